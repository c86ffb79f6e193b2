"""Statistics of a model's outputs on one experience."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..distributed import DistributedGroup
from ..tracing.predictions import Prediction

_ABSENT_CLASS_RATIO = 0.05  # relative to the mean class probability


class OutputStatistics:
    """Accumulates output statistics batch by batch. The `has_*` methods are collective: every rank must call them."""

    def __init__(self, group: DistributedGroup) -> None:
        self._ranks = group
        self._class_probability_sums: Tensor | None = None
        self._is_per_position = False

    def record_outputs(self, predictions: Sequence[Prediction]) -> None:
        outputs = [prediction.tensor for prediction in predictions]
        self._is_per_position |= bool(outputs) and all(output.dim() > 2 for output in outputs)
        has_main_output = len(outputs) == 1 or (len(outputs) > 1 and predictions[0].is_logits)
        if has_main_output and outputs[0].dim() == 2 and outputs[0].numel():
            sums = outputs[0].detach().float().softmax(1).sum(0)
            previous_sums = self._class_probability_sums
            self._class_probability_sums = (
                sums + previous_sums if previous_sums is not None and len(previous_sums) == len(sums) else sums
            )

    def has_per_position_outputs(self) -> bool:
        """Whether every output had a value for each token or pixel."""
        return any(self._ranks.all_gather_object(self._is_per_position))

    def has_absent_classes(self) -> bool:
        """Whether there was one row of logits per sample, and some class had a negligible total probability."""
        local_sums = None if self._class_probability_sums is None else self._class_probability_sums.cpu()
        gathered_sums = [sums for sums in self._ranks.all_gather_object(local_sums) if sums is not None]
        if not gathered_sums:
            return False
        sums = nn.utils.rnn.pad_sequence(gathered_sums).sum(1)
        return bool(sums.min() < _ABSENT_CLASS_RATIO * sums.mean())
