"""Hooks that are attached to a user's objects only during training."""

from collections.abc import Callable
from typing import Any


class TransientHook:
    """A hook that becomes a no-op in a deep copy or a pickle of the object that holds it."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return None if self.function is None else self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return TransientHook, ()
