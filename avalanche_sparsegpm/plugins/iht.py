"""Iterative hard thresholding as an Avalanche plugin."""

from collections.abc import Mapping, Sized
from typing import Any

from ..argument_validation import validate_integer
from ..core.thresholding.budget import HardThreshold, SparsityBudget
from ..core.tracing.model_inspection import Patterns, get_layer_name
from ..core.user_warnings import WarningRegistry
from ..formats.versions import create_header, read_versioned_state
from .base.data_passes import create_example_forward
from .base.strategy_hooks import ExperienceLoop
from .base.task_plugin import TaskPlugin
from .strategy import Strategy

_FORMAT = "hard thresholding"
# With an equal fraction the first task underfits, and with the entire budget the last tasks cannot learn.
_FIRST_TASK_BUDGET_FRACTION = 0.5


class IHTPlugin(TaskPlugin):
    """After each update, keeps the weights of largest magnitude and sets the others to zero.

    Pruned weights may become nonzero again. With `GPMPlugin`, weights that earlier tasks use are never
    pruned, and both plugins' invariants hold at the end of every experience.

    Args:
        nonzeros: The maximum number of nonzero weights.
        sparsity: Instead of `nonzeros`: the minimum fraction of weights that are zero, in [0, 1).
        structure: "rows" keeps or prunes entire units or channels, and "columns" entire inputs, by their norm.
        layers: Shell-style patterns for the layers to threshold. By default every trainable one.
        per_layer: Whether each layer has a separate budget. Defaults to False with `nonzeros`, and to True with
            `sparsity`, where a global top-k selection would zero the layers with the smallest initial weights.
        biases: Whether biases count towards the budget, and can be pruned.
        release_over: With `GPMPlugin`, the number of tasks over which the budget is released: half to the
            first, the rest evenly. By default the length of the training stream.

    Attributes:
        threshold: The `HardThreshold`.
        figures: The last task's logged metrics, as in `figures["fc1"]["sparsity"]`.

    Raises:
        ValueError: Not exactly one of `nonzeros` and `sparsity` is given, or an argument is out of range.
            An infeasible budget is rejected before the first step.
    """

    stored_type = "IHTPlugin"
    stored_fields = {
        "threshold": "threshold",
        "release_over": "release_over",
        "_tasks": "_task_count",
        "_notices": "_warnings",
    }
    not_stored = ("_budget", "_task_ended")
    _budget: SparsityBudget | None = None
    _task_ended = False

    def __init__(
        self,
        nonzeros: int | None = None,
        *,
        sparsity: float | None = None,
        structure: str | None = None,
        layers: Patterns | None = None,
        per_layer: bool | None = None,
        biases: bool = True,
        release_over: int | None = None,
    ) -> None:
        super().__init__()
        self.threshold = HardThreshold(nonzeros, sparsity, structure, layers, per_layer, biases)
        self.release_over = None if release_over is None else validate_integer("release_over", release_over)
        self._task_count = 0
        self._warnings = WarningRegistry()

    def state_dict(self) -> dict[str, Any]:
        """Returns the number of completed tasks, which sets the released budget. The weights hold the support."""
        self._require_task_boundary()
        return create_header(_FORMAT) | {"tasks": self._task_count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the number of tasks.

        Args:
            state: From `state_dict`.

        Raises:
            ValueError: The state is corrupt or is from a newer release. Nothing is changed.
        """
        self._require_task_boundary()
        self._task_count = validate_integer("tasks", read_versioned_state(state, _FORMAT, ["tasks"])["tasks"], 0)

    def _get_released_fraction(self, strategy: Strategy) -> float:
        if self.threshold.structure == "rows":  # a pruned unit gets no gradient, so it could never regrow
            return 1.0
        experience = strategy.experience.logging()
        stream = getattr(getattr(experience, "origin_experience", experience), "origin_stream", None)
        total_task_count = self.release_over or (len(stream) if isinstance(stream, Sized) else 1)
        return (
            1.0
            if self._task_count + 1 >= total_task_count
            else _FIRST_TASK_BUDGET_FRACTION
            + (1 - _FIRST_TASK_BUDGET_FRACTION) * self._task_count / (total_task_count - 1)
        )

    def start_task(self, strategy: Strategy) -> None:
        self._budget = None

    def start_experience(self, strategy: Strategy, loop: ExperienceLoop) -> None:
        if self._budget is None or self._budget.model is not strategy.model:
            run_forward = create_example_forward(strategy)
            if run_forward is None:  # an empty experience has nothing to threshold
                return
            self._budget = SparsityBudget(
                self.threshold, strategy.model, run_forward, self._get_released_fraction(strategy)
            )
        loop.step.budgets.append(self._budget)

    def end_task(self, strategy: Strategy, dataset: Any) -> None:
        self._task_count += bool(len(dataset))
        self._task_ended = True
        metrics = {} if self._budget is None else self._budget.report()
        self._warnings.warn_once(
            "emptied",
            "Thresholding has pruned every weight of these layers: {}. Raise the budget, or set per_layer=True.",
            [f"'{name}'" for name, values in metrics.items() if not values["nonzeros"]],
        )
        self.publish_metrics(strategy, "IHT", metrics)

    def finalize_experience(self, strategy: Strategy) -> None:
        task_ended, self._task_ended = self._task_ended, False
        if self._budget is None or self._loop is None or not task_ended:
            return
        # A plugin later in the list may have replaced or modified weights.
        self._budget.update_allocation(self._loop.step.constraint_sets)
        self._budget.apply_threshold()
        directions = {get_layer_name(name): count for name, count in self._loop.step.count_free_directions().items()}
        free_directions = {name: count for name, count in directions.items() if name in self.figures}
        self._warnings.warn_once(
            "no freedom",
            "No row of these layers has more weights than the protected rank, so they can learn only with new "
            "budget: {}. Lower threshold= or sparsity=.",
            [f"'{name}'" for name, count in free_directions.items() if not count],
        )
        self.publish_metrics(
            strategy, "IHT", {name: {"free_directions": count} for name, count in free_directions.items()}
        )

    def _apply(self) -> None:
        """Never called. Unpickling a version-1 checkpoint of an unfinished task looks up this method."""
