"""Argument validation, with errors that name the parameter and its value."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


def validate_number(name: str, value: Any, interval: str) -> float:
    """Returns `value` as a float if it lies in `interval`, which is written like "(0, 1]"."""
    lower, upper = (float(bound) for bound in interval[1:-1].split(","))
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        number = float(value)
        if lower < number < upper or (number, interval[0]) == (lower, "[") or (number, interval[-1]) == (upper, "]"):
            return number
    raise ValueError(f"{name} must be a number in {interval}, not {value!r}.")


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum:
        return int(value)
    raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def require_exactly_one(**options: Any) -> None:
    if sum(value is not None for value in options.values()) != 1:
        raise ValueError(f"Give exactly one of {' and '.join(f'{name}=' for name in options)}.")


def create_unknown_name_error(kind: str, name: Any, valid_names: Iterable[str]) -> ValueError:
    """Returns the error for a `name` outside `valid_names`, which suggests the closest match."""
    names = list(valid_names)
    message = f"Unknown {kind} {name!r}."
    if matches := difflib.get_close_matches(str(name), names, n=1, cutoff=0):
        message += f" Did you mean {matches[0]!r}?"
    if 1 < len(names) <= 16:
        message += f" Choices: {', '.join(names)}."
    return ValueError(message)
