"""k-winners and heterogeneous dropout as one mask per site: dropout first, then top-k selection."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats.pickle_support import Stored
from ..linalg.top_k import compute_positive_top_k_mask, compute_top_k_mask, is_numpy_compatible
from ..torch_internals import is_eager, is_in_backward_pass

_QUANTIZATION_LEVELS = 2**16
_DRAWS_PER_WORD = 4
_MIN_INT64 = torch.iinfo(torch.int64).min


class Site(NamedTuple):
    """One call of one module, whose values a gate will mask.

    Attributes:
        call_count: The number of calls of the module in one forward pass.
        rectified: The activation is a ReLU, so only positive values matter.
        on_input: Mask the module's input in place. An in-place activation's return value may be discarded.
        activation: A non-monotonic function that follows the gate, and so must be applied before ranking.
    """

    module: str
    call_index: int
    call_count: int
    width: int
    axis: int
    rectified: bool = False
    on_input: bool = False
    activation: str | None = None
    options: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return self.module if self.call_count == 1 else f"{self.module}#{self.call_index}"


class Gate(Stored):
    """The mask at one site. It is neither a module nor a buffer, so `state_dict` and DDP ignore it.

    Attributes:
        k: The number of units to keep, or None for all.
        counts: While not None, accumulates each unit's number of positive outputs.
        dropout_override: Applies dropout although the module is in eval mode: in any pass, or only in a
            backward pass, where activation checkpointing recomputes a forward pass that applied it.
    """

    stored_type = "Gate"
    stored_fields = {"site": "site", "k": "k", "_drop_above": "_drop_thresholds"}
    not_stored = ("counts", "dropout_override")
    counts: Tensor | None = None
    dropout_override: Literal["any pass", "backward pass"] | None = None

    def __init__(self, site: Site) -> None:
        self.site = site
        self.k: int | None = None
        self._drop_thresholds: Tensor | None = None

    def set_keep_probabilities(self, probabilities: Tensor | None, device: torch.device) -> None:
        if probabilities is None or bool((probabilities == 1).all()):
            self._drop_thresholds = None
        else:
            kept_level_count, min_int16 = (
                (probabilities * _QUANTIZATION_LEVELS).round().clamp(min=1),
                -_QUANTIZATION_LEVELS // 2,
            )
            self._drop_thresholds = (min_int16 + kept_level_count - 1).to(device, torch.int16)

    def _get_drop_thresholds(self, training: bool) -> Tensor | None:
        if not training and self.dropout_override is not None:
            training = self.dropout_override == "any pass" or is_in_backward_pass()
        return self._drop_thresholds if training else None

    def compute_mask(self, values: Tensor, training: bool) -> Tensor | None:
        """A 0/1 mask to multiply `values` by, or None if they pass unchanged."""
        site = self.site
        if values.shape[site.axis] != site.width:
            raise RuntimeError(
                f"The gate at '{site.name}' expects {site.width} units but got shape {tuple(values.shape)}. "
                "If the model calls that module a varying number of times, select another with at=."
            )
        scores = values.detach()
        if site.activation is not None:
            scores = getattr(F, site.activation)(scores, **(site.options or {}))
        if site.axis != -1:
            scores = scores.movedim(site.axis, -1)
        mask = None
        if (thresholds := self._get_drop_thresholds(training)) is not None:
            mask = self._sample_dropout_mask(scores, thresholds)
            scores = scores * mask
        if self.k is not None:
            winners = compute_top_k_mask(scores, self.k, positive=site.rectified)
            mask = winners if mask is None or site.rectified else winners.mul_(mask)
        if self.counts is not None:
            if mask is not None and self.k is not None and site.rectified:
                active = mask
            else:
                active = (scores if mask is None else scores * mask).clamp(min=0).sign_()
            self.counts += active.reshape(-1, site.width).sum(0, dtype=torch.float32).nan_to_num_().long()
        return mask if mask is None or site.axis == -1 else mask.movedim(-1, site.axis)

    def can_mask_in_place(self, values: Tensor) -> bool:
        site = self.site
        return (
            site.axis == -1
            and is_numpy_compatible(values)
            and values.is_contiguous()
            and values.shape[-1] == site.width
        )

    def apply_mask_in_place(self, values: Tensor, training: bool) -> None:
        """Masks the input or output of a ReLU in place, without recording the operation in autograd.

        A ReLU's gradient is zero wherever its output is zero, so its backward pass applies the same mask.
        """
        rows = (values.detach() if values.requires_grad else values).numpy().reshape(-1, self.site.width)
        if (thresholds := self._get_drop_thresholds(training)) is not None:
            rows *= _sample_int16(rows.size, values.device).numpy().reshape(rows.shape) <= thresholds.cpu().numpy()
        if self.k is not None:
            active = compute_positive_top_k_mask(rows, self.k)
            rows *= active
        if self.counts is not None:
            counts = self.counts.numpy()
            counts += (rows > 0 if self.k is None else active).view(np.uint8).sum(0, dtype=np.uint32)

    def _sample_dropout_mask(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        if thresholds.device != scores.device:
            thresholds = self._drop_thresholds = thresholds.to(scores.device)
        shape = scores.shape
        if self.site.axis != -1:  # feature maps drop whole channels
            shape = torch.Size([shape[0], *[1] * (len(shape) - 2), shape[-1]])
        if not is_eager(scores):
            draws = torch.randint(-_QUANTIZATION_LEVELS // 2, _QUANTIZATION_LEVELS // 2, shape, device=scores.device)
            return (draws <= thresholds).to(scores.dtype)
        draws = _sample_int16(shape.numel(), scores.device).view(shape)
        return torch.le(draws, thresholds, out=scores.new_empty(shape))


def _sample_int16(count: int, device: torch.device) -> Tensor:
    """Random int16 values, four per random 64-bit word, because generating words dominates dropout's cost."""
    words = torch.empty(math.ceil(count / _DRAWS_PER_WORD), dtype=torch.int64, device=device)
    words.random_(_MIN_INT64, None)  # all 64 bits
    return words.view(torch.int16)[:count]
