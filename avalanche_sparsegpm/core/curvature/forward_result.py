"""The outputs of one forward pass, from which Monte Carlo gradients are backpropagated."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layers import Product, StackedProduct
from ..tracing.batches import count_samples
from ..tracing.layer_tracer import LayerCall
from ..tracing.packing import PackingDetector
from ..tracing.predictions import Prediction


class RecordedCall(NamedTuple):
    """A layer call, with the shape and the autograd node of its output."""

    call: LayerCall
    output_shape: torch.Size
    node: Any


class ModelOutput(NamedTuple):
    """One prediction that depends on a captured layer.

    Attributes:
        class_axis: The softmax axis.
        is_logits: Whether the model returns it under a name that marks class logits.
        predictions_per_sample: Its number of tokens or pixels per sample, excluding padding.
        last_call: The last layer call on which it depends. Its `product.inputs` are the features of this output.
    """

    tensor: Tensor
    class_axis: int
    is_logits: bool
    predictions_per_sample: float
    last_call: LayerCall


class ForwardResult(NamedTuple):
    """The outputs of one pass, and the number of samples in it. Each sequence of a packed row is one sample."""

    outputs: list[ModelOutput]
    sample_count: int


# Draws Monte Carlo gradients. Returns pairs of a tensor (an output or its features) and the gradient at that tensor.
GradientSampler = Callable[[ForwardResult], Sequence[tuple[Tensor, Tensor]]]


def create_forward_result(
    predictions: Sequence[Prediction],
    row_masks: Sequence[Tensor | None],
    calls: Sequence[RecordedCall],
    packing: PackingDetector,
    batch_size: int,
) -> ForwardResult:
    """`row_masks` has the non-padding rows of each of `predictions`, and `calls` is in forward order."""
    tensors = [prediction.tensor for prediction in predictions]
    lengths = [count_samples(tensor) for tensor in tensors]
    sample_count = batch_size if batch_size in lengths else min(lengths)
    if packing.sequence_lengths is not None and any(
        t.dim() > 2 and packing.is_packed(t.shape[:2].numel()) for t in tensors
    ):
        sample_count = len(packing.sequence_lengths)
    outputs = []
    for (tensor, is_logits), row_mask in zip(predictions, row_masks, strict=True):
        last = calls[-1] if len(tensors) == 1 else _find_last_call(tensor, calls)
        axis = _infer_class_axis(tensor, last)
        row_count = count_samples(tensor) if tensor.dim() <= 2 else tensor.numel() / tensor.shape[axis]
        if row_mask is not None and tensor.dim() > 2:
            row_count = int(row_mask.sum())
        outputs.append(ModelOutput(tensor, axis, is_logits, max(1.0, row_count / sample_count), last.call))
    return ForwardResult(outputs, sample_count)


def _find_last_call(output: Tensor, calls: Sequence[RecordedCall]) -> RecordedCall:
    """Returns the last of `calls` in the autograd graph of `output`."""
    call_indices = {recorded.node: index for index, recorded in enumerate(calls) if recorded.node is not None}
    stack: list[Any] = [output.grad_fn]
    visited, found = set(), []
    while stack:
        node = stack.pop()
        if node in call_indices:
            found.append(call_indices[node])
        elif node is not None and node not in visited:
            visited.add(node)
            stack += [next_node for next_node, _ in node.next_functions]
    return calls[max(found, default=-1)]


def _infer_class_axis(output: Tensor, last: RecordedCall) -> int:
    """Returns 1, the class axis of torch's losses, or -1 if the output comes from a per-token linear layer."""
    is_linear = type(last.call.product) in (Product, StackedProduct)
    shape = last.output_shape
    return -1 if is_linear and output.numel() == shape.numel() and output.shape[-1:] == shape[-1:] else 1
