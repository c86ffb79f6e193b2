"""The sequences in a packed batch, whose rows each concatenate several of them."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_BOUNDARY_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens", "cu_seqlens")


class PackingDetector:
    """Reads the sequence boundaries from the arguments of `model`.

    Attributes:
        sequence_lengths: Of the last pass, in row-major order and on the CPU. None if that batch was not packed.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.sequence_lengths: Tensor | None = None

    @contextmanager
    def record_pass(self, row_count: int) -> Iterator[None]:
        """Sets `sequence_lengths` for a pass over a batch of `row_count` rows."""
        self.sequence_lengths = None
        if isinstance(self._model, torch.jit.ScriptModule):  # it accepts no hooks
            yield
            return
        calls: list[dict[str, Any]] = []
        names = inspect.signature(self._model.forward).parameters
        with self._model.register_forward_pre_hook(
            lambda module, args, kwargs: calls.append(dict(zip(names, args, strict=False)) | kwargs), with_kwargs=True
        ):
            yield
        if calls:
            self.sequence_lengths = _find_sequence_lengths(calls[-1], row_count)

    def is_packed(self, token_count: int) -> bool:
        """Whether a tensor with `token_count` rows has one for each token of a packed batch."""
        return self.sequence_lengths is not None and int(self.sequence_lengths.sum()) == token_count

    def split_into_sequences(self, rows: Tensor) -> list[Tensor]:
        """Splits (blocks, rows, positions, width) into one (blocks, sequences, length, width) per distinct length."""
        lengths = self.sequence_lengths
        assert lengths is not None
        starts, tokens = lengths.cumsum(0) - lengths, rows.flatten(1, 2)
        return [tokens[:, starts[lengths == n, None] + torch.arange(n)] for n in lengths.unique().tolist()]


def _find_sequence_lengths(arguments: Mapping[str, Any], row_count: int) -> Tensor | None:
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    boundaries = next((arguments[name] for name in _BOUNDARY_ARGUMENTS if arguments.get(name) is not None), None)
    if boundaries is not None:
        lengths = torch.as_tensor(boundaries).flatten().cpu().long().diff()
        return lengths[lengths > 0]
    if not isinstance(positions, Tensor) or positions.dim() != 2 or not positions.numel():
        return None
    positions = positions.cpu().expand(row_count if len(positions) == 1 else -1, -1)
    is_start = torch.ones_like(positions, dtype=torch.bool)
    is_start[:, 1:] = (positions == positions.amin(1, keepdim=True))[:, 1:] & (positions.diff() <= 0)
    if isinstance(mask, Tensor) and mask.shape == positions.shape:  # the position ids of padding are arbitrary
        is_token = mask.cpu() != 0
        is_start[:, 1:] &= is_token[:, 1:] & is_token[:, :-1]
    if not is_start[:, 1:].any():
        return None
    return is_start.flatten().cumsum(0).bincount()[1:]
