"""Calls a user-defined factory with the options of a study file."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ...argument_validation import create_unknown_name_error


def get_parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(factory).parameters


def accepts_option(factory: Callable[..., Any], option: str) -> bool:
    parameters = get_parameters(factory)
    return option in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def call_factory(
    factory: Callable[..., Any], name: str, options: Mapping[str, Any], study_arguments: Mapping[str, Any]
) -> Any:
    """Calls `factory` with the user's `options` and the `study_arguments` that the study supplies."""
    for option in options:
        if option in study_arguments:
            raise ValueError(f"The study sets {option} itself, so remove it from the options of {name}.")
        if not accepts_option(factory, option):
            raise create_unknown_name_error(f"option of {name}:", option, get_parameters(factory))
    try:
        inspect.signature(factory).bind(**options, **study_arguments)
    except TypeError as error:
        raise ValueError(f"{name} cannot be called: {error}. Check its options.") from error
    return factory(**options, **study_arguments)
