"""Detects a strategy or another plugin that modifies protected weights between experiences."""

from collections.abc import Set

from avalanche.training.plugins import CWRStarPlugin, FromScratchTrainingPlugin, GDumbPlugin
from torch import nn

from ...core.linalg.weight_fingerprint import compare_fingerprints, compute_fingerprints
from ...core.projection.memory import ProjectionMemory
from ...core.user_warnings import format_names
from ..strategy import Strategy

_SWAPPED_NAMES_ATTRIBUTE = "sparsegpm_exchanged"
_WEIGHT_REWRITING_PLUGINS = {
    CWRStarPlugin: "CWR* rewrites the classifier",
    GDumbPlugin: "GDumb resets the weights",
    FromScratchTrainingPlugin: "Training from scratch resets the weights",
}


def reject_weight_rewriting_plugins(strategy: Strategy) -> None:
    for plugin_class, description in _WEIGHT_REWRITING_PLUGINS.items():
        if any(isinstance(plugin, plugin_class) for plugin in strategy.plugins):
            raise ValueError(
                f"{description} at each experience, so outputs on earlier tasks cannot be preserved. "
                "Use one method or the other."
            )


def get_swapped_parameter_names(strategy: Strategy) -> frozenset[str]:
    """Returns the parameters that hold inference values between experiences and trained values in training."""
    return vars(strategy).get(_SWAPPED_NAMES_ATTRIBUTE, frozenset())


def register_swapped_parameters(strategy: Strategy, names: set[str]) -> None:
    vars(strategy)[_SWAPPED_NAMES_ATTRIBUTE] = get_swapped_parameter_names(strategy) | names


class WeightIntegrityCheck:
    """Fingerprints of the protected tensors, for the parts of a `train` call without an active constraint set."""

    def __init__(self, memory: ProjectionMemory, model: nn.Module) -> None:
        self._memory = memory
        self._fingerprints = compute_fingerprints(memory.create_protection_plan(model).get_protected_values())

    def exclude_parameters(self, names: Set[str]) -> None:
        self._fingerprints = {
            name: fingerprint for name, fingerprint in self._fingerprints.items() if name not in names
        }

    def verify_weights(self, model: nn.Module) -> None:
        """Raises `ValueError` if a protected tensor differs from its fingerprint."""
        similarities = compare_fingerprints(
            self._fingerprints, self._memory.create_protection_plan(model).get_protected_values()
        )
        if changed := sorted(f"'{name}'" for name, similarity in similarities.items() if not similarity.is_equal):
            raise ValueError(
                f"The strategy or one of its plugins has rewritten protected weights between two experiences: "
                f"{format_names(changed)}. Outputs on earlier tasks have changed. If this is intended, modify the "
                "weights between calls to train, or call accept(model) on the projection plugin immediately afterwards."
            )
