"""Support for Avalanche's dynamically expanding classifiers in the projection memory."""

from avalanche.models import IncrementalClassifier, MultiHeadClassifier
from avalanche.models.cosine_layer import CosineIncrementalClassifier, SplitCosineLinear
from torch import Tensor, nn

from ...core.projection.coverage import pad_mask
from ...core.projection.memory import ProjectionMemory
from ...core.tracing.model_inspection import get_named_modules, get_named_parameters


def find_untrained_rows(model: nn.Module) -> dict[str, Tensor]:
    """Returns, by weight name, a mask of each dynamic head's rows that are still masked and so untrained."""
    names = {id(parameter): name for name, parameter in get_named_parameters(model).items()}
    heads = []
    for module in model.modules():
        if isinstance(module, IncrementalClassifier) and module.masking:
            heads.append((module, module.active_units))
        elif isinstance(module, IncrementalClassifier):  # unmasked, but listed because it will expand
            heads.append((module, module.active_units.new_ones(module.classifier.out_features)))
        elif isinstance(module, MultiHeadClassifier) and module.masking:
            heads += [(head, getattr(module, f"active_units_T{task}")) for task, head in module.classifiers.items()]
    weights = [(head.classifier.weight, active) for head, active in reversed(heads)]  # outer masks override
    return {names[id(weight)]: ~pad_mask(active.bool(), len(weight)) for weight, active in weights}


def remap_cosine_heads(memory: ProjectionMemory, model: nn.Module) -> set[str]:
    """Updates `memory.coverage` after a `CosineIncrementalClassifier` has moved its old rows to `fc.fc1`.

    Returns:
        The names of the parameters whose values were replaced.
    """
    changed_names: set[str] = set()
    for prefix, module in get_named_modules(model).items():
        if isinstance(module, CosineIncrementalClassifier) and isinstance(module.fc, SplitCosineLinear):
            unsplit_name, old_rows_name, new_rows_name = (
                f"{prefix}.fc.{part}weight".lstrip(".") for part in ("", "fc1.", "fc2.")
            )
            known_shapes, old_rows = memory.coverage.shapes, module.fc.fc1.weight
            if unsplit_name in known_shapes or known_shapes.get(old_rows_name, old_rows.shape) != old_rows.shape:
                memory.coverage = memory.coverage.replace_frozen_tensors(
                    {old_rows_name: old_rows}, removed={unsplit_name, new_rows_name}
                )
                changed_names |= {unsplit_name, new_rows_name}
    return changed_names
