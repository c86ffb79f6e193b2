"""What `RetentionCallback` measured at the end of training."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ChangedReply:
    """The greedy replies to a held-out `prompt` before and after training, and the KL divergence per token."""

    prompt: str
    before: str
    after: str
    kl: float


@dataclass(frozen=True)
class ForgettingReport:
    """How far training moved the model on the held-out conversations. `print` gives a summary.

    Args:
        kl: KL(before || after) in nats per reply token.
        top_token_agreement: The fraction of reply tokens at which the most probable token is unchanged.
        first_token_kl: `kl` at the first token of each reply, which decides its format.
        first_token_agreement: `top_token_agreement` at the first token.
        max_kl: The budget, or None if the run was only measured.
        weight: The final weight of the KL term.
        changed_replies: The conversations with the largest KL divergence, in descending order.
    """

    kl: float
    top_token_agreement: float
    first_token_kl: float
    first_token_agreement: float
    max_kl: float | None
    weight: float
    changed_replies: tuple[ChangedReply, ...]

    def __str__(self) -> str:
        lines = [
            f"Held-out KL: {self.kl:.3f} nats per token (max_kl={self.max_kl}), "
            f"{self.first_token_kl:.3f} at the first token",
            f"Top-token agreement: {self.top_token_agreement:.0%}, {self.first_token_agreement:.0%} at the first token",
        ]
        for reply in self.changed_replies:
            lines += [
                f"{reply.prompt!r} (KL {reply.kl:.3f})",
                f"  before: {reply.before!r}",
                f"  after:  {reply.after!r}",
            ]
        return "\n".join(lines)
