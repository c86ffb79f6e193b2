"""Helpers shared by the `state_dict` and `load_state_dict` methods."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor


def copy_to_cpu(value: Any) -> Any:
    """Returns a deep copy with its tensors on the CPU."""
    if isinstance(value, Mapping):
        return {key: copy_to_cpu(item) for key, item in value.items()}
    if type(value) is list:
        return [copy_to_cpu(item) for item in value]
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


@contextmanager
def report_corrupt_state(format_name: str) -> Iterator[None]:
    """Converts an error raised while a state is parsed into a `ValueError` that reports corruption."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, ZeroDivisionError) as error:
        cause = error if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"This {format_name} state is corrupt: {cause}. Load an earlier copy.") from error
