"""A preview of what the plugins would do to a model."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate
from torch import nn

from .gates.gate_set import GateSet
from .gates.site_selection import select_default_sites, select_sites
from .projection.memory import ProjectionMemory
from .projection.memory_budget import Forecast
from .projection.protection_plan import ProtectionPlan
from .rules import Hard, Rule
from .tracing.forward_pass import create_dry_run, extract_model_inputs
from .tracing.model_inspection import Patterns, get_logical_shape, get_named_tensors, normalize_patterns, unwrap_model


@dataclass(frozen=True, repr=False)
class Description:
    """Prints as tables, with the totals and the forecast below the list of tensors.

    Attributes:
        treatment: For each parameter and running statistic: "projected", "frozen" or "free".
        reasons: For each of those, a short explanation of its treatment.
        gates: The width of each gate site.
        totals: For each treatment, the element count of the parameters that receive it.
        forecast: The memory's maximum size and the estimated peak allocation of an update, in bytes.
    """

    treatment: dict[str, str]
    reasons: dict[str, str]
    gates: dict[str, int]
    totals: dict[str, int]
    forecast: Forecast

    def __repr__(self) -> str:
        rows = [(name, treatment, self.reasons[name]) for name, treatment in self.treatment.items()]
        tensors = tabulate(rows, ["tensor", "treatment", "why"], disable_numparse=True)
        element_count = max(1, sum(self.totals.values()))
        totals = ", ".join(
            f"{count:,} {treatment} ({count / element_count:.1%})" for treatment, count in self.totals.items()
        )
        stored, peak = (f"{size / 1e6:,.1f} MB" for size in self.forecast)
        gates = tabulate(list(self.gates.items()), ["gate at", "units"], disable_numparse=True)
        return (
            f"{tensors}\n\nParameters: {totals}.\n"
            f"The memory will hold at most {stored}. An update will need about {peak} beside the model.\n\n"
            f"{gates if self.gates else 'There is no hidden activation to gate.'}"
        )


def describe(
    model: nn.Module, batch: Any, *, rule: Rule | None = None, free: Patterns = (), at: Patterns | None = None
) -> Description:
    """Reports which tensors would be projected, frozen or free after training on such data, and the gate sites.

    Args:
        model: Any torch model. It is not changed.
        batch: The model's input, or a batch from a loader: (x, y) or (x, y, task labels).
        rule: The rule to preview. The default is `Hard(1)`.
        free: As for `GPMPlugin`.
        at: As for the gate plugins.

    Returns:
        A `Description`, which prints as tables.

    Raises:
        ValueError: The settings are invalid for the model.
    """
    root = unwrap_model(model)
    inputs = extract_model_inputs(root, batch)
    graph = GateSet(root).trace_dataflow(create_dry_run(root, inputs))
    sites = select_default_sites(graph) if at is None else select_sites(graph, normalize_patterns(at))
    memory = ProjectionMemory(rule or Hard(1.0), free=free)
    coverage, forecast = memory.forecast_size(root, inputs)
    entries = ProtectionPlan(coverage, root, memory.free).entries
    treatment = {name: entry.treatment for name, entry in entries.items()}
    reasons = {name: entry.reason for name, entry in entries.items()}
    totals = Counter(dict.fromkeys(("projected", "frozen", "free"), 0))
    for name, tensor in get_named_tensors(root).items():
        if isinstance(tensor, nn.Parameter):
            totals[treatment[name]] += math.prod(get_logical_shape(tensor))
    return Description(treatment, reasons, {site.name: site.width for site in sites}, dict(totals), forecast)
