"""A teacher's next-token distributions in a size that is independent of the vocabulary, and the KL divergence to them.

The vocabulary is partitioned into the teacher's most probable tokens and a few buckets for the tail. The KL divergence
over that partition is a lower bound on the full one, and it and its gradient are zero if the student equals the
teacher. With a single tail bucket, one unlikely token could take the whole mass of the tail at no cost.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

# Maps token ids (batch, length) and a count to logits (batch, at least count, vocabulary) of the last positions. The
# model must be causal, because sequences are padded on the right without a mask.
LogitsFunction = Callable[[Tensor, int], Tensor]

MICRO_BATCH_SIZE = 8
_TOP_TOKEN_COUNT = 32
_TAIL_BUCKET_COUNT = 16
_MIN_PROBABILITY = 1e-30


class ReferenceSequence(NamedTuple):
    """A token sequence with the teacher's distribution for each token after the prompt. All tensors are on the CPU.

    Attributes:
        token_ids: The prompt and its continuation.
        top_token_ids: (continuation length, top tokens), in descending order of probability.
        log_probabilities: Of the top tokens and then of the tail buckets, in float16.
    """

    token_ids: Tensor
    top_token_ids: Tensor
    log_probabilities: Tensor

    @property
    def prompt_length(self) -> int:
        return len(self.token_ids) - len(self.top_token_ids)


class TokenDivergence(NamedTuple):
    """For each continuation token of a sequence: KL(teacher || student), and whether their top tokens are equal."""

    kl: Tensor
    agreement: Tensor


@torch.no_grad()
def record_teacher(
    compute_logits: LogitsFunction, prompts: Sequence[Sequence[int]], continuations: Sequence[Sequence[int]]
) -> list[ReferenceSequence]:
    """Records the model's distribution for each token of `continuations`. No prompt or continuation may be empty."""
    if not all(map(len, [*prompts, *continuations])):
        raise ValueError("Every entry of prompts and continuations must have at least one token.")
    token_ids = [torch.tensor([*prompt, *rest]) for prompt, rest in zip(prompts, continuations, strict=True)]
    sequences = []
    for start in range(0, len(prompts), MICRO_BATCH_SIZE):
        batch = slice(start, start + MICRO_BATCH_SIZE)
        batch_logits = _compute_continuation_logits(compute_logits, token_ids[batch], list(map(len, prompts[batch])))
        for ids, logits in zip(token_ids[batch], batch_logits, strict=True):
            top_token_ids = logits.topk(min(_TOP_TOKEN_COUNT, logits.shape[1])).indices
            log_probabilities = _compute_partition_log_probabilities(logits, top_token_ids)
            if log_probabilities.isnan().any():
                raise ValueError("The teacher's logits contain NaN or infinity. Check the model's weights and dtype.")
            sequences.append(ReferenceSequence(ids, top_token_ids.int().cpu(), log_probabilities.half().cpu()))
    return sequences


def compute_divergences(
    compute_logits: LogitsFunction, sequences: Sequence[ReferenceSequence]
) -> list[TokenDivergence]:
    """Runs the student once on all of `sequences`. The KL divergences are differentiable."""
    batch_logits = _compute_continuation_logits(
        compute_logits, [item.token_ids for item in sequences], [item.prompt_length for item in sequences]
    )
    divergences = []
    for sequence, logits in zip(sequences, batch_logits, strict=True):
        top_token_ids = sequence.top_token_ids.to(logits.device, torch.long)
        teacher = sequence.log_probabilities.to(logits).log_softmax(1)  # renormalizes after rounding to float16
        student = _compute_partition_log_probabilities(logits, top_token_ids)
        kl = functional.kl_div(student, teacher, reduction="none", log_target=True).sum(1)
        # Comparing values counts a tie, which is common in bfloat16, as agreement.
        agreement = logits.gather(1, top_token_ids[:, :1])[:, 0] == logits.amax(1)
        divergences.append(TokenDivergence(kl, agreement))
    return divergences


def _compute_continuation_logits(
    compute_logits: LogitsFunction, token_ids: list[Tensor], prompt_lengths: list[int]
) -> list[Tensor]:
    """Returns, for each sequence, the float32 logits that predict its tokens after the prompt."""
    inputs = pad_sequence([ids[:-1] for ids in token_ids], batch_first=True)
    offset = min(prompt_lengths)
    position_count = inputs.shape[1] + 1 - offset
    rows = compute_logits(inputs, position_count)[:, -position_count:].unbind()
    return [
        row[prompt_length - offset : len(ids) - offset].float()
        for row, ids, prompt_length in zip(rows, token_ids, prompt_lengths, strict=True)
    ]


def _compute_partition_log_probabilities(logits: Tensor, top_token_ids: Tensor) -> Tensor:
    """Every token outside `top_token_ids` belongs to the tail bucket `token_id % _TAIL_BUCKET_COUNT`."""
    log_probabilities = logits.log_softmax(1)
    tail = functional.pad(
        log_probabilities.exp().scatter(1, top_token_ids, 0), (0, -logits.shape[1] % _TAIL_BUCKET_COUNT)
    )
    buckets = tail.unflatten(1, (-1, _TAIL_BUCKET_COUNT)).sum(1).clamp(min=_MIN_PROBABILITY).log()
    top = log_probabilities.gather(1, top_token_ids).clamp(min=torch.finfo(torch.float16).min)
    return torch.cat([top, buckets], 1)
