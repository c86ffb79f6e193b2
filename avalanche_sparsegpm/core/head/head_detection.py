"""Finding the layer whose outputs are a model's logits."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..objective import MAX_CLASS_COUNT
from ..tracing.forward_pass import enter_inspection_mode, get_prediction_tensors, is_multi_task
from ..tracing.model_inspection import get_named_modules, get_named_tensors, unwrap_model

MAX_FEATURE_COUNT = 8192


def find_head(model: nn.Module, run: Callable[[], Any], *, allow_frozen: bool = False) -> str | None:
    """Returns the name of the trainable `Linear` that gives one row of logits per sample, if there is one.

    Args:
        run: Runs the model on a batch.
    """
    if is_multi_task(unwrap_model(model)):
        return None
    modules, called_names = get_named_modules(model), []
    with enter_inspection_mode(model):
        with ExitStack() as hooks:
            for name, module in modules.items():
                if type(module).forward is nn.Linear.forward:
                    hooks.enter_context(module.register_forward_hook(lambda *_, name=name: called_names.append(name)))
            run()
        if not called_names or called_names.count(name := called_names[-1]) > 1:
            return None
        layer: Any = modules[name]
        is_writable = (allow_frozen or layer.weight.requires_grad) and _has_untied_weights(model, layer)
        return name if is_writable and _is_logit_layer(layer, run) else None


def validate_head_size(name: str, head: Any) -> None:
    """The statistics grow with the square of `in_features`, and the measurement of the loss with `out_features`."""
    for option, limit in (("in_features", MAX_FEATURE_COUNT), ("out_features", MAX_CLASS_COUNT)):
        if getattr(head, option) > limit:
            raise ValueError(
                f"The head '{name}' has {option}={getattr(head, option)}, and a closed-form head allows at most "
                f"{limit}. Use a smaller head, or GPMPlugin(rule=Retention()), which does not solve it."
            )


def _has_untied_weights(model: nn.Module, layer: Any) -> bool:
    """False if they are computed from other tensors or shared with another module."""
    all_tensors = list(get_named_tensors(model, include_aliases=True).values())
    weights = [tensor for tensor in (layer.weight, layer.bias) if tensor is not None]
    path_count = sum(module is layer for _, module in unwrap_model(model).named_modules(remove_duplicate=False))
    return all(sum(weight is other for other in all_tensors) == path_count for weight in weights)


def _is_logit_layer(layer: nn.Module, run: Callable[[], Any]) -> bool:
    """Replaces the layer's output by two random ones, and checks that the model's output follows."""
    (_, first_outputs), (injected, outputs) = _run_with_random_output(layer, run), _run_with_random_output(layer, run)
    if injected.dim() != 2 or injected.shape[1] < 2:
        return False
    for first_output, output in zip(first_outputs, outputs, strict=True):
        if output.shape == injected.shape and output.is_floating_point():
            is_unmasked = (first_output != output).any(0)
            actual, expected = (logits[:, is_unmasked].float().log_softmax(1) for logits in (output, injected))
            if is_unmasked.any() and torch.allclose(actual, expected, atol=0.05):
                return True
    return False


def _run_with_random_output(layer: nn.Module, run: Callable[[], Any]) -> tuple[Tensor, list[Tensor]]:
    injected = []

    def replace_output(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        injected.append(torch.randn_like(output))
        return injected[0].clone()

    with layer.register_forward_hook(replace_output):
        outputs = get_prediction_tensors(run())
    return injected[0], outputs
