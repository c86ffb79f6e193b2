"""The state that a rule stores for one block, and the context in which it is updated."""

from typing import NamedTuple

from torch import Tensor

from ..layers import Layer

State = dict[str, Tensor]


class Context(NamedTuple):
    """The layer and the experience for which a rule is updated.

    Attributes:
        position: The layer's index among the projected layers, in forward-pass order.
        experiences: The number of experiences in the memory before this one.
        noise_floor: The fraction of the input covariance's trace below which an eigenvalue is rounding error.
        directions: The maximum rank of each basis that a soft rule stores, or None in a small model.
        will_grow: Whether the layer is a shared head that will gain classes.
    """

    layer: Layer
    position: int
    experiences: int
    noise_floor: float
    directions: int | None = None
    will_grow: bool = False
