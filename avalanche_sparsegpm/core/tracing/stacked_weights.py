"""Rewrites a product with a stack of matrices, such as the experts of a mixture, as one product per matrix."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.registry import bind_arguments
from .operands import ParameterIndex, get_function_name

# "grouped_mm_fallback" is the custom operator that transformers uses where torch has no kernel.
_GROUPED_PRODUCTS = {"_grouped_mm", "grouped_mm_fallback"}
_BATCHED_PRODUCTS = {"bmm", "matmul", "__matmul__"}
Multiply = Callable[[Tensor, Tensor], Tensor]


def run_stacked_product(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], index: ParameterIndex, multiply: Multiply
) -> Tensor | None:
    """Returns the result of the call, or None if it is not a product of activations with a stack of weights.

    Args:
        multiply: Computes and traces `rows @ matrix`.
    """
    name = get_function_name(func)
    if name in _GROUPED_PRODUCTS:
        arguments = bind_arguments(("inputs", "stack", "offs", "bias", "out_dtype"), args, kwargs)
        if len(args) < 2 or arguments.get("bias") is not None or not index.is_stack(args[1]):
            return None
        offsets = arguments.get("offs")
        if offsets is None:
            result = _multiply_batches(args[0], args[1], index, multiply)
        else:
            result = _multiply_groups(args[0], args[1], offsets, index, multiply)
        return None if result is None else result.to(arguments.get("out_dtype") or result.dtype)
    if name not in _BATCHED_PRODUCTS or kwargs or len(args) != 2:
        return None
    if index.is_stack(args[1]):
        return _multiply_batches(args[0], args[1], index, multiply)
    if index.is_stack(args[0]) and args[1].dim() > 1 and index.get_name(args[1]) is None:
        result = _multiply_batches(args[1].mT, index.transpose_view(args[0]), index, multiply)
        return None if result is None else result.mT.contiguous()
    return None


def _multiply_groups(
    rows: Tensor, stack: Tensor, offsets: Tensor, index: ParameterIndex, multiply: Multiply
) -> Tensor | None:
    """Multiplies the rows before each of `offsets` by one matrix. Rows beyond the last offset give zeros."""
    if rows.dim() != 2 or index.get_name(rows) is not None:
        return None
    groups = enumerate(pairwise([0, *offsets.tolist()]))
    products = torch.cat([multiply(rows[start:stop], index.select_matrix(stack, i)) for i, (start, stop) in groups])
    return F.pad(products, (0, 0, 0, len(rows) - len(products)))


def _multiply_batches(inputs: Tensor, stack: Tensor, index: ParameterIndex, multiply: Multiply) -> Tensor | None:
    """Computes `inputs @ stack`, with one product for all entries of `stack` that are copies of one block."""
    if inputs.dim() == 2:
        inputs = inputs if index.get_name(inputs) else inputs.expand(len(stack), -1, -1)
    if inputs.dim() != 3 or len(inputs) != len(stack) or not len(stack) or index.get_name(inputs) is not None:
        return None
    entries_by_block: dict[int, list[int]] = {}
    for entry, block in enumerate(index.get_blocks(stack)):
        entries_by_block.setdefault(block, []).append(entry)
    products, order = [], []
    for entries in entries_by_block.values():
        product = multiply(inputs[entries].flatten(0, 1), index.select_matrix(stack, entries[0]))
        products.append(product.unflatten(0, (len(entries), inputs.shape[1])))
        order += entries
    return torch.cat(products)[torch.tensor(order).argsort()]
