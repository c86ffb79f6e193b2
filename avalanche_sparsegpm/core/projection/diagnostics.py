"""Warnings about frozen parameters and degenerate protected subspaces."""

from collections.abc import Mapping

from torch import nn

from ..constraints.base import Constraint
from ..tracing.model_inspection import get_layer_name, get_named_parameters, get_named_tensors
from ..user_warnings import WarningRegistry
from .coverage import Coverage
from .protection_plan import ProtectionPlan
from .replaced_heads import HeadChanges

_MIN_DIAGNOSED_WIDTH = 8  # a narrower layer reaches full rank immediately, and later layers still train
_MIN_SIZE_FOR_RANK_ONE_WARNING = 100


def warn_frozen_parameters(registry: WarningRegistry, plan: ProtectionPlan) -> None:
    """Names each trainable tensor that `plan` freezes, with one warning per unsupported PEFT method."""
    untrainable = {
        name
        for name, tensor in get_named_tensors(plan.model).items()
        if isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    }
    names_by_method: dict[str | None, list[str]] = {}
    for name, entry in plan.entries.items():
        if entry.treatment == "frozen" and name not in untrainable:
            names_by_method.setdefault(entry.unsupported_method, []).append(name)
    for method, names in names_by_method.items():
        cause = (
            "project them or did not capture their inputs"
            if method is None
            else f"constrain these parameters of the PEFT method ({method}) as it does the two factors of LoRA"
        )
        registry.warn_once(
            "frozen",
            f"Frozen from now on, because the memory cannot {cause}: {{}}. List them in free= to keep training them.",
            names,
        )


def warn_blocked_adapters(
    registry: WarningRegistry, plan: ProtectionPlan, constraints: Mapping[str, Constraint]
) -> None:
    """Names each adapter that trains only its up factor, if every update of that factor is removed."""
    parameters = get_named_parameters(plan.model)
    registry.warn_once(
        "blocked adapter",
        "These adapter factors cannot change, because the other factor is frozen (LoRA-FA) and responds to protected "
        "inputs: {}. Add a new adapter for this task, train both factors, or use a soft rule.",
        [
            up.weight
            for down, up, *_ in plan.list_adapters()
            if parameters[up.weight].requires_grad
            and not parameters[down.weight].requires_grad
            and up.weight in constraints
            and constraints[up.weight].report().get("kept_share") == 0
        ],
    )


def warn_head_changes(changes: HeadChanges) -> None:
    """Unlike the other warnings, these describe an event, and are repeated whenever it occurs."""
    WarningRegistry().warn_once(
        "replaced",
        "These weights are unrelated to the protected ones, so they train as a new head, without protection: {}. "
        "To protect their current outputs instead, call accept(model) before training.",
        changes.replaced,
    )
    WarningRegistry().warn_once(
        "reinitialized",
        "These weights are unrelated to the protected ones, and their current outputs are now protected: {}. "
        "If you have reinitialized them, list them in free=.",
        changes.reinitialized,
    )


def warn_degenerate_ranks(
    registry: WarningRegistry, coverage: Coverage, summary: Mapping[str, Mapping[str, float]], sample_count: int
) -> None:
    full_rank_layers, rank_one_layers = [], []
    for name, layer in coverage.layers.items():
        metrics = summary[get_layer_name(name)]
        if layer.width < _MIN_DIAGNOSED_WIDTH or not {"rank", "free_share"} <= metrics.keys():
            continue
        # The output of a normalization layer spans only width − 1 dimensions.
        if metrics["free_share"] * layer.width < 1.001:
            full_rank_layers.append(f"'{get_layer_name(name)}'")
        if metrics["rank"] == 1 and min(sample_count, layer.width) >= _MIN_SIZE_FOR_RANK_ONE_WARNING:
            rank_one_layers.append(f"'{get_layer_name(name)}'")
    registry.warn_once(
        "full",
        "The protected subspace of these layers has full rank, so their updates are zero: {}. "
        "Lower threshold=, or use a soft rule.",
        full_rank_layers,
    )
    registry.warn_once(
        "one direction",
        "One eigenvalue dominates the input covariance of these layers, so the protected subspace has rank 1: {}. "
        "Centre the inputs, raise threshold=, or use Retention.",
        rank_one_layers,
    )
