"""The search for one method: a grid search, then a local search from the best point."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..spec.method import Method
from .axes import Axis

Point = dict[str, Any]


class Trial(NamedTuple):
    """One evaluated point of a search.

    Attributes:
        score: The validation ACC, or None if a run did not finish.
    """

    point: Point
    score: float | None


def _get_sort_key(trial: Trial) -> tuple[float, float]:
    """Sorts by descending score. Unfinished trials come last, by ascending `lr`."""
    return (math.inf, trial.point["lr"]) if trial.score is None else (-trial.score, 0)


def is_at_boundary(value: float, tried: set[float]) -> bool:
    """Whether `value` is the minimum or maximum of `tried`. Zero is excluded, since no setting is negative."""
    return len(tried) > 1 and value != 0 and value in (min(tried), max(tried))


class MethodSearch:
    """Stores the trials of one method, and proposes the next point.

    Attributes:
        trials: In chronological order. The earlier trial wins a tie.
    """

    def __init__(self, method: Method, axes: list[Axis], budget: int) -> None:
        self.method, self.axes, self.budget = method, axes, budget
        self.trials: list[Trial] = []
        self._proposed: list[Point] = []
        self._step_counts: Counter[str] = Counter()

    @property
    def best(self) -> Trial | None:
        best = min(self.trials, key=_get_sort_key)
        return None if best.score is None else best

    def propose_initial_points(self) -> list[Point]:
        """Returns the full grid if it fits in `budget`, or else a random sample that uses half of `budget`."""
        shape = [len(axis.values) for axis in self.axes]
        size = math.prod(shape)
        count = size if size <= self.budget else math.ceil(self.budget / 2)
        for flat_index in sorted(np.random.default_rng(0).choice(size, count, replace=False)):
            indices = np.unravel_index(flat_index, shape)
            self._proposed.append({axis.name: axis.values[i] for axis, i in zip(self.axes, indices, strict=True)})
        return list(self._proposed)

    def _is_outermost(self, point: Point, axis: Axis, direction: int) -> bool:
        """Whether `axis` can be extrapolated and no trial lies beyond `point` in `direction`."""
        if axis.search is None:
            return False
        return all((trial.point[axis.name] - point[axis.name]) * direction <= 0 for trial in self.trials)

    def _generate_neighbours(self, point: Point) -> Iterator[tuple[Axis, Point]]:
        """Yields extrapolating steps first, and otherwise prefers the axis with the fewest steps so far."""
        moves = [(axis, direction) for axis in self.axes for direction in (-1, 1)]
        moves.sort(key=lambda move: (not self._is_outermost(point, *move), self._step_counts[move[0].name]))
        for axis, direction in moves:
            for value in axis.find_neighbour(point[axis.name], direction):
                yield axis, point | {axis.name: value}

    def propose_next_point(self) -> Point | None:
        """Returns None if the budget is exhausted or no neighbour remains. No point is proposed twice."""
        if len(self.trials) >= self.budget:
            return None
        for trial in sorted(self.trials, key=_get_sort_key):
            for axis, point in self._generate_neighbours(trial.point):
                if point not in self._proposed:
                    self._proposed.append(point)
                    self._step_counts[axis.name] += 1
                    return point
        return None

    def list_boundary_settings(self) -> list[str]:
        """Lists the settings whose best value is the smallest or largest one tried."""
        if (best := self.best) is None:
            return []
        tried = {axis.name: {trial.point[axis.name] for trial in self.trials} for axis in self.axes if axis.search}
        return [name for name, values in tried.items() if is_at_boundary(best.point[name], values)]
