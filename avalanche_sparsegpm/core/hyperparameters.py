"""The tuned constants of Retention, and the limit on what its statistics reveal."""

from dataclasses import dataclass

# No mixture component or class statistic is estimated from fewer samples.
MIN_SAMPLE_COUNT = 5


@dataclass(frozen=True)
class Hyperparameters:
    """Chosen on validation data. docs/retention.md has an ablation of each.

    Attributes:
        penalty_weight: Multiplies the EKFAC penalty.
        feature_weight: The weight of the whitened features in that penalty, relative to the outputs.
        damping: Added to each EKFAC eigenvalue, as a multiple of the mean over its input direction.
        decay_start: Beyond this many experiences, the penalty is divided by the square root of their number.
        min_penalty_scale: The fraction of the penalty that remains when distillation covers all old data.
        distillation_weight: Relative to the user's loss, the weight of distillation on the minibatch, and the largest
            weight of the loss on the mixture's samples.
        output_error_weight: The realism of the mixture is 0 once this multiple of the outputs' squared error on its
            samples reaches their variance.
        mismatch_scale: The closed-form head gives the mixture's samples half weight if the squared error of their
            class means is this fraction of the features' variance.
    """

    penalty_weight: float = 4.0
    feature_weight: float = 0.075
    damping: float = 0.5
    decay_start: float = 4.0
    min_penalty_scale: float = 0.02
    distillation_weight: float = 2.0
    output_error_weight: float = 2.0
    mismatch_scale: float = 0.02
