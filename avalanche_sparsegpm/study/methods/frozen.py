"""The frozen-backbone baseline."""

from typing import Any

from ...plugins.head import ClosedFormHeadPlugin
from ...plugins.strategy import Strategy


class FrozenBackbonePlugin(ClosedFormHeadPlugin):
    """Trains on the first experience only. Each later one updates the LDA head from one pass in eval mode."""

    def __init__(self) -> None:
        super().__init__(discriminant=True)

    def before_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if strategy.clock.train_exp_counter > 0:
            strategy.train_epochs = 0
        super().before_training_exp(strategy, *args, **kwargs)
