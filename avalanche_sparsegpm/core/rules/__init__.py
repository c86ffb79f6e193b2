"""Update rules: the state to store for each layer, and the constraint that it imposes on optimizer steps."""

from ..curvature.context import Context, State
from .base import Rule
from .combined import Combined
from .hard import Hard, Thresholds
from .kronecker import Kronecker
from .quadratic_penalty import ElasticRule
from .retention import Retention
from .ridge import Ridge
from .scaled import Scaled
from .spectral_filter_rule import GainRule

__all__ = [
    "Combined",
    "Context",
    "ElasticRule",
    "GainRule",
    "Hard",
    "Kronecker",
    "Retention",
    "Ridge",
    "Rule",
    "Scaled",
    "State",
    "Thresholds",
]
