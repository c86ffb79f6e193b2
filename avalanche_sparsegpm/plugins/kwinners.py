"""k-winner activations as an Avalanche plugin."""

from ..core.gates.kwinners import KWinners
from .base.gate_plugin import GatePlugin


class KWinnersPlugin(GatePlugin, KWinners):
    """Keeps the k largest activations of a layer and zeroes the others, in training and in evaluation.

    On feature maps the winners are chosen across channels at each position, and on token sequences
    across features for each token. The plugin attaches itself to the strategy's model.

    Args:
        k: The number of winners.
        fraction: Instead of `k`: the fraction of each layer's units, in (0, 1], rounded down but at least one.
        at: Module names, `name#call` for one call of a shared module, or wildcards over the hidden
            activations. By default those of the dense layers, or else the widest feature maps.

    Attributes:
        counts: Each unit's count of nonzero activations over all completed tasks, by site name.
        figures: The last task's logged metrics, by site and then by metric name.

    Raises:
        ValueError: Not exactly one of `k` and `fraction` is given, or it is out of range. Settings that do
            not match the model are rejected before the first step.
    """
