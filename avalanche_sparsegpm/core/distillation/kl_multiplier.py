"""The Lagrange multiplier of a constraint on the KL divergence."""

import math

from ...argument_validation import validate_number

_UNIT_WEIGHT_KL = 0.03  # the budget whose initial weight is 1
_MAX_WEIGHT_RATIO = 100.0  # to the initial weight, in either direction; limits integral windup
_INTEGRAL_GAIN = 0.05  # per optimizer step
_PROPORTIONAL_GAIN = 0.5
_MAX_LOG_ERROR = 1.5


class KLMultiplier:
    """A proportional-integral controller for the logarithm of the KL term's weight.

    Its error is log(kl / max_kl), so it behaves alike at every budget. The integral is the Lagrange multiplier, and the
    proportional term damps its oscillation.
    """

    def __init__(self, max_kl: float) -> None:
        self.max_kl = validate_number("max_kl", max_kl, "(0, inf)")
        # For a linear task loss and a quadratic KL term, the optimum's KL is proportional to 1 / weight**2.
        self._initial_weight = math.sqrt(_UNIT_WEIGHT_KL / self.max_kl)
        self.integral = self.weight = self._initial_weight

    @property
    def is_active(self) -> bool:
        """Whether the budget binds: the multiplier has not decayed from its initial value."""
        return self.integral >= self._initial_weight

    def update_weight(self, kl: float) -> None:
        """Takes one step with `kl`, a smoothed estimate on sequences that the model has not trained on."""
        error = min(math.log(max(kl / self.max_kl, math.exp(-_MAX_LOG_ERROR))), _MAX_LOG_ERROR)
        self.integral = self._clamp_weight(self.integral * math.exp(_INTEGRAL_GAIN * error))
        self.weight = self._clamp_weight(self.integral * math.exp(_PROPORTIONAL_GAIN * error))

    def _clamp_weight(self, weight: float) -> float:
        return min(max(weight, self._initial_weight / _MAX_WEIGHT_RATIO), self._initial_weight * _MAX_WEIGHT_RATIO)
