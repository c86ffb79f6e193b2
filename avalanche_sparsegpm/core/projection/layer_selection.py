"""The first pass of a memory update, which selects the projected layers and captures their inputs."""

from collections.abc import Mapping

from torch import Tensor

from ..curvature.capture import Capture
from ..curvature.context import Context
from ..linalg.eigendecomposition import get_noise_floor
from ..precision import get_working_dtype
from ..tracing.forward_pass import is_multi_task
from ..tracing.layer_tracer import LayerCall
from ..tracing.model_inspection import select_tensor_names
from ..tracing.parameter_usage import ParameterUsage
from .capture_view import is_quantized_view
from .coverage import Coverage
from .lora import PeftAdapters, find_peft_adapters
from .memory_budget import select_max_rank
from .memory_snapshot import MemorySnapshot


def _attribute_adapter_uses(usage: ParameterUsage, peft: PeftAdapters) -> ParameterUsage:
    """Returns `usage` without the adapters. One that has run in place of its base weight counts as a use of that."""
    used = usage.signatures.keys() | usage.lookups.keys() | usage.other_uses
    replaced = {weight for name in used for weight in peft.base_weights.get(name, ())} - used
    usage = usage.exclude_names(set(peft.methods))
    usage.other_uses |= replaced
    return usage


def select_layers(
    snapshot: MemorySnapshot, capture: Capture, unused_rows: Mapping[str, Tensor], *, capture_inputs: bool
) -> tuple[Coverage, list[Context]]:
    """Returns the coverage extended by the data of `capture`, and a context for each layer to update."""
    rule, previous_coverage, tensors = snapshot.rule, snapshot.coverage, capture.tensors
    free_names = select_tensor_names(capture.model, snapshot.free, "free=")
    peft = find_peft_adapters(capture.model)
    untrainable = {name for name, tensor in tensors.items() if not (tensor.requires_grad or snapshot.capture_frozen)}
    untrainable -= snapshot.states.keys() | {adapter.base_weight for adapter in peft.loras}
    if not peft.methods:  # a quantized layer never trains, but it is loaded in order to get an adapter
        untrainable -= {name for name, tensor in tensors.items() if is_quantized_view(tensor)}
    up_factors = {up.weight for up in previous_coverage.adapters.values()}
    skipped = untrainable | free_names | previous_coverage.permanently_frozen | peft.methods.keys() | up_factors

    def get_tolerance(call: LayerCall) -> float | None:
        if call.weight in skipped:
            return None
        if call.product.width > rule.max_width:
            raise ValueError(
                f"'{call.weight}' has {call.product.width} inputs per unit, and this rule supports at most "
                f"{rule.max_width}. Freeze it with requires_grad_(False), or leave it unprotected with "
                f"free=['{call.weight}']."
            )
        return rule.get_tolerance(call.weight, snapshot.experiences) if capture_inputs else None

    usage = _attribute_adapter_uses(capture.trace_inputs(get_tolerance), peft)
    coverage = previous_coverage.merge_usage(usage, tensors, free_names, unused_rows, skipped)
    # A per-layer list of thresholds has an entry for each layer, trainable or not.
    unindexed_names = free_names | (previous_coverage.permanently_frozen - untrainable)
    indexed_layers = Coverage().merge_usage(usage, tensors, free_names, {}, unindexed_names).layers
    names = [name for name in usage.signatures if name in indexed_layers or name in coverage.layers]
    rule.validate_layers([coverage.layers.get(name) or indexed_layers[name] for name in names], tensors)
    max_rank, contexts = select_max_rank(rule, coverage.layers.values(), capture), []
    for index, name in enumerate(names):
        if (layer := coverage.layers.get(name)) is not None:
            noise_floor = get_noise_floor(get_working_dtype(tensors[name]))
            is_growing = name in unused_rows and not is_multi_task(capture.model)
            contexts.append(Context(layer, index, snapshot.experiences, noise_floor, max_rank, is_growing))
    return coverage, contexts
