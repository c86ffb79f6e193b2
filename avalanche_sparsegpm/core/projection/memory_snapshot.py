"""An immutable view of a projection memory, for code that only reads it."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from ..curvature.context import State
from ..rules.base import Rule
from .coverage import Coverage
from .tensor_matching import extend_to_copies, find_new_names

__all__ = ["MemorySnapshot", "find_new_names"]


class MemorySnapshot(NamedTuple):
    """The `ProjectionMemory` attributes of the same names, at one time.

    The memory replaces `coverage` and `states` and never mutates them, so a snapshot shares them without a copy.
    """

    rule: Rule
    free: tuple[str, ...]
    capture_frozen: bool
    experiences: int
    coverage: Coverage
    states: dict[str, list[State]]

    def rename_tensors(self, new_names: Mapping[str, str]) -> "MemorySnapshot":
        """Merging gives a module and its copies in `modules_to_save` one name, under which one of them remains."""
        coverage = self.coverage.remove_tensors(self.coverage.find_superseded_names(new_names))
        states = {new_names.get(name, name): self.states[name] for name in coverage.layers}
        return self._replace(coverage=coverage.rename_tensors(new_names), states=states)

    def extend_to_copies(self, model: nn.Module) -> tuple["MemorySnapshot", dict[str, str]]:
        """Returns a snapshot in which copies of protected tensors share their states, and the source of each copy."""
        coverage, sources = extend_to_copies(self.coverage, model)
        if coverage is self.coverage:
            return self, sources
        states = dict(self.states)
        for name, source in sources.items():
            states |= {name: states[source]} if source in states else {}
        return self._replace(coverage=coverage, states={name: states[name] for name in coverage.layers}), sources
