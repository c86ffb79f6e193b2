"""The closed-form head as an Avalanche plugin."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..argument_validation import validate_integer
from ..core.distributed import DistributedGroup
from ..core.head.closed_form import NO_HEAD_MESSAGE
from .base.head_plugin import HeadPlugin
from .base.sampling import Collate, create_sample_loader
from .base.task_plugin import DEFAULT_UPDATE_INTERVAL


class ClosedFormHeadPlugin(HeadPlugin):
    """After each experience, solves the classifier on all data so far, from sufficient statistics.

    The solution is written into the model's own last layer, and the trained one is restored for training.
    It is exact if the layers below do not change. If they do, protect them with a rule. A model that is no
    single-head classifier is rejected with a `ValueError` before it trains.

    Args:
        discriminant: Use linear discriminant analysis instead of ridge regression, as `RetentionPlugin` does. It is
            more accurate with many classes.
        samples: How many samples of each experience to use, or None for all. At least ten are used for
            each input of the head.
        update_every: In a stream without task boundaries, the head is solved after this many samples.

    Attributes:
        head: The `ClosedFormHead`.
        figures: What was logged for the last task, as in `figures["fc3"]["ridge"]`.
    """

    def __init__(
        self, *, discriminant: bool = False, samples: int | None = 10_000, update_every: int = DEFAULT_UPDATE_INTERVAL
    ) -> None:
        super().__init__()
        self.samples = None if samples is None else validate_integer("samples", samples)
        self.update_every = validate_integer("update_every", update_every)
        self._initialize_head(discriminant)

    def handle_missing_head(self) -> None:
        raise ValueError(f"{NO_HEAD_MESSAGE} This model or its loss is of another kind. Use RetentionPlugin() instead.")

    def protect(
        self, model: nn.Module, dataset: Any, *, batch_size: int = 64, collate_fn: Collate | None = None
    ) -> None:
        """Adds `dataset` to the statistics and solves the head, without training.

        Args:
            model: The model that will be trained.
            dataset: Yields (x, y), or x to keep a pretrained head's rows until their classes get labels.
            batch_size: The number of samples per forward pass.
            collate_fn: Collates samples into a batch, as in `DataLoader`.

        Raises:
            ValueError: The dataset is empty, values are not finite, or the model is no single-head classifier.
        """
        layer = self._find_unprotected_head(model, dataset, validate_integer("batch_size", batch_size), collate_fn)
        assert layer is not None
        group, sample_count = DistributedGroup(model), self._get_sample_count(model, layer)
        loader = create_sample_loader(
            dataset, batch_size, group, sample_count, self.head.experiences, collate_fn=collate_fn
        )
        self._add_untrained_task(model, layer, loader, is_labelled=True)

    def accept(self, model: nn.Module) -> None:
        """Accepts `model` as the one that the statistics describe, regardless of changes to its weights.

        Args:
            model: The same network, with weights that you have edited.

        Raises:
            ValueError: Its head does not match the statistics.
        """
        self.head.accept(model)

    def reset(self) -> None:
        """Clears the state, for use with a new model."""
        self.head.reset()
        self._online_task_dataset, self._pending_chunks = None, ()

    def state_dict(self) -> dict[str, Any]:
        """Returns the statistics and both heads, as tensors and plain values. Save it together with the model."""
        self._require_task_boundary()
        return self.head.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the state.

        Args:
            state: From `state_dict`.

        Raises:
            ValueError: The state is corrupt or is from a newer release. Nothing is changed.
        """
        self._require_task_boundary()
        self.head.load_state_dict(state)
