"""The plugin for the setting `gradient_clip_norm`."""

from typing import Any

from avalanche.core import SupervisedPlugin
from torch.nn.utils import clip_grad_norm_

from ...formats.pickle_support import Stored
from ...plugins.strategy import Strategy


class GradientClipping(Stored, SupervisedPlugin):
    """Limits the global gradient norm before each step, after any plugin's `after_backward` has changed it."""

    stored_fields = {"max_norm": "max_norm"}

    def __init__(self, max_norm: float) -> None:
        super().__init__()
        self.max_norm = max_norm

    def before_update(self, strategy: Strategy, **kwargs: Any) -> None:
        clip_grad_norm_(strategy.model.parameters(), self.max_norm)
