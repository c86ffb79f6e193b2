"""Keeps a causal language model within a KL budget of its teacher, in any training loop."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...argument_validation import validate_integer, validate_number
from .kl_multiplier import KLMultiplier
from .sparse_teacher import MICRO_BATCH_SIZE, LogitsFunction, ReferenceSequence, TokenDivergence, compute_divergences

_HELD_OUT_INTERVAL = 2  # in optimizer steps
_SMOOTHING_DECAY = 0.85  # per measurement


class ForgettingMetrics(NamedTuple):
    """The KL divergence in nats per token and the top-token agreement, over all tokens and over first tokens."""

    kl: float
    top_token_agreement: float
    first_token_kl: float
    first_token_agreement: float


class TokenDistillation:
    """Adds the gradient of a KL term on reference sequences, with a weight that holds the held-out KL at `max_kl`.

    Call `accumulate_gradients` once per optimizer step, before the task's backward passes and with dropout disabled.
    If torch.distributed is initialized, every rank must call it, and each takes different sequences.

    Args:
        training: The sequences of the KL term, which are used in cyclic order.
        held_out: Sequences from the same distribution, which are only measured.
        max_kl: The budget in nats per token. With None, the KL is measured and no gradient is added.
        batch_size: The number of `training` sequences per step and rank.
        first_token_weight: The additional weight of each sequence's first token, relative to the mean over tokens.
        additional: Sequences from another distribution. Each step adds half a batch of them.
    """

    def __init__(
        self,
        training: Sequence[ReferenceSequence],
        held_out: Sequence[ReferenceSequence],
        max_kl: float | None,
        *,
        batch_size: int = 2,
        first_token_weight: float = 0.0,
        additional: Sequence[ReferenceSequence] = (),
    ) -> None:
        if not held_out or (max_kl is not None and not training):
            raise ValueError(
                f"Expected reference sequences, but got {len(training)} training, {len(held_out)} held_out."
            )
        self.training, self.held_out, self.additional = training, held_out, additional
        self.multiplier = None if max_kl is None else KLMultiplier(max_kl)
        self._batch_size = validate_integer("batch_size", batch_size)
        self._first_token_weight = validate_number("first_token_weight", first_token_weight, "[0, inf)")
        self._rank, self._world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._step_count = 0
        self._draw_counts = {"training": 0, "held_out": 0, "additional": 0}
        self._smoothed_sums = torch.zeros(6)

    @property
    def weight(self) -> float:
        return 0.0 if self.multiplier is None else self.multiplier.weight

    @property
    def running_metrics(self) -> ForgettingMetrics | None:
        """A moving average over recent sequences that the model had not trained on, or None before the first."""
        return _normalize_sums(self._smoothed_sums) if self._smoothed_sums.any() else None

    def accumulate_gradients(
        self, compute_logits: LogitsFunction, backward: Callable[[Tensor], Any] = Tensor.backward
    ) -> None:
        """Calls `backward` on the weighted KL term of each micro-batch, and then updates the weight."""
        half_batch_size = (self._batch_size + 1) // 2
        unseen: list[TokenDivergence] = []
        if self.multiplier is not None:
            batch = self._draw_batch("training", self._batch_size) + self._draw_batch("additional", half_batch_size)
            divergences = self._backpropagate_batch(compute_logits, backward, batch)
            # Until its first update, a training sequence is a held-out sample that needs no additional pass.
            if self._draw_counts["training"] <= len(self.training):
                unseen = divergences[: self._batch_size]
        if not unseen and self._step_count % _HELD_OUT_INTERVAL == 0:
            unseen = _measure_divergences(compute_logits, self._draw_batch("held_out", half_batch_size))
        if unseen:
            sums = _sum_divergences(unseen)
            if self._world_size > 1:
                dist.all_reduce(sums)
            if sums.isfinite().all():  # float16 can overflow in a step that the gradient scaler then skips
                self._smoothed_sums = _SMOOTHING_DECAY * self._smoothed_sums + sums.cpu()
        # In the first step the student equals the teacher, whatever the weight.
        if self.multiplier is not None and self._step_count and (metrics := self.running_metrics):
            self.multiplier.update_weight(metrics.kl)
        self._step_count += 1

    def evaluate_held_out(self, compute_logits: LogitsFunction) -> tuple[ForgettingMetrics, list[float]]:
        """Returns the metrics over all held-out sequences, and the mean KL divergence of each."""
        divergences = _measure_divergences(compute_logits, self.held_out)
        return _normalize_sums(_sum_divergences(divergences)), [float(item.kl.mean()) for item in divergences]

    def state_dict(self) -> dict[str, Any]:
        """Returns the progress of training. The sequences are not included."""
        return {
            "step_count": self._step_count,
            "draw_counts": dict(self._draw_counts),
            "smoothed_sums": self._smoothed_sums,
            "multiplier": None if self.multiplier is None else (self.multiplier.integral, self.multiplier.weight),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step_count, self._draw_counts = state["step_count"], dict(state["draw_counts"])
        self._smoothed_sums = state["smoothed_sums"]
        if self.multiplier is not None and state["multiplier"] is not None:
            self.multiplier.integral, self.multiplier.weight = state["multiplier"]

    def _draw_batch(self, split: str, size: int) -> list[ReferenceSequence]:
        sequences, start = getattr(self, split), self._draw_counts[split] + self._rank * size
        self._draw_counts[split] += size * self._world_size
        return [sequences[index % len(sequences)] for index in range(start, start + size) if sequences]

    def _backpropagate_batch(
        self, compute_logits: LogitsFunction, backward: Callable[[Tensor], Any], batch: list[ReferenceSequence]
    ) -> list[TokenDivergence]:
        # A fixed denominator weights all tokens equally, also in a batch of one short sequence.
        mean_length = sum(len(sequence.top_token_ids) for sequence in self.held_out) / len(self.held_out)
        detached = []
        for micro_batch in _split_batch(batch):
            divergences = compute_divergences(compute_logits, micro_batch)
            losses = [item.kl.sum() / mean_length + self._first_token_weight * item.kl[0] for item in divergences]
            backward(torch.stack(losses).sum() * (self.weight / len(batch)))
            detached += [TokenDivergence(item.kl.detach(), item.agreement) for item in divergences]
        return detached


def _split_batch(sequences: Sequence[ReferenceSequence]) -> Iterator[Sequence[ReferenceSequence]]:
    return (sequences[start : start + MICRO_BATCH_SIZE] for start in range(0, len(sequences), MICRO_BATCH_SIZE))


@torch.no_grad()
def _measure_divergences(
    compute_logits: LogitsFunction, sequences: Sequence[ReferenceSequence]
) -> list[TokenDivergence]:
    return [item for batch in _split_batch(sequences) for item in compute_divergences(compute_logits, batch)]


def _sum_divergences(divergences: list[TokenDivergence]) -> Tensor:
    """Returns the sums of KL, agreement and 1, over all tokens and then over first tokens."""
    tables = [torch.stack([item.kl, item.agreement.to(item.kl), torch.ones_like(item.kl)], 1) for item in divergences]
    return torch.stack([torch.cat([table.sum(0), table[0]]) for table in tables]).sum(0)


def _normalize_sums(sums: Tensor) -> ForgettingMetrics:
    table = sums.view(2, 3)
    return ForgettingMetrics(*(table[:, :2] / table[:, 2:]).clamp(min=0).flatten().tolist())
