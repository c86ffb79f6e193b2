"""A record of how a traced pass used a model's tensors."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


class LayerSignature(NamedTuple):
    """The bias, block count and layout with which a weight was applied."""

    bias: str | None
    blocks: int
    layout_name: str


@dataclass
class ParameterUsage:
    """The tensor uses traced in a pass over an experience.

    Attributes:
        signatures: For each weight in order of first use, the signatures with which it was applied.
        lookups: For each embedding table, a mask of the rows that were read.
        other_uses: Tensors that the outputs depend on in any other way.
        statistics: By module name, the running statistics that it updates in train mode and its outputs depend on.
    """

    signatures: dict[str, set[LayerSignature]] = field(default_factory=dict)
    lookups: dict[str, Tensor] = field(default_factory=dict)
    other_uses: set[str] = field(default_factory=set)
    statistics: dict[str, set[str]] = field(default_factory=dict)

    def merge_usage(self, other: "ParameterUsage") -> None:
        for weight, signatures in other.signatures.items():
            self.signatures.setdefault(weight, set()).update(signatures)
        for table, rows in other.lookups.items():
            self.lookups[table] = self.lookups.get(table, rows) | rows
        self.other_uses |= other.other_uses
        for module, names in other.statistics.items():
            self.statistics.setdefault(module, set()).update(names)

    def exclude_names(self, names: set[str]) -> "ParameterUsage":
        signatures = {name: signatures for name, signatures in self.signatures.items() if name not in names}
        lookups = {name: rows for name, rows in self.lookups.items() if name not in names}
        return ParameterUsage(signatures, lookups, self.other_uses - names, self.statistics)
