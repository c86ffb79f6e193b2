"""The registry of method parts: the name, settings, factory, storage and tuned settings of each.

Study files are validated before torch is imported, so modules that define parts import torch and
Avalanche only inside functions.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, NamedTuple, TypeVar

from ...argument_validation import create_unknown_name_error
from ..spec.field_types import StrictModel

Build = TypeVar("Build", bound=Callable[..., Any])


class Role(IntEnum):
    """The category of a part. Parts are sorted by role in a method's name and in its plugin list."""

    PLAIN = auto()
    RULE = auto()
    HEAD = auto()
    WINNERS = auto()
    DROPOUT = auto()
    WEIGHTS = auto()
    BASELINE = auto()
    STRATEGY = auto()
    USER_PLUGIN = auto()


_ONE_PER_METHOD = (Role.RULE, Role.HEAD, Role.DROPOUT, Role.STRATEGY)
_JOINT_COMPATIBLE_ROLES = (Role.PLAIN, Role.WINNERS, Role.WEIGHTS, Role.USER_PLUGIN)


class SearchSpec(NamedTuple):
    """A setting that `tune` searches.

    Attributes:
        ratio: The factor between adjacent trial values.
        is_fraction: The setting is between 0 and 1, so `ratio` applies to its odds.
    """

    name: str
    ratio: float
    is_fraction: bool = False


class Storage(NamedTuple):
    """The state that a part retains between experiences: arbitrarily nested tensors, and a sample count."""

    tensors: Any = ()
    samples: int = 0


@dataclass(frozen=True)
class Part:
    """One term of a method such as gpm+k+hd.

    Attributes:
        settings: The fields that the part reads. Once it is registered, study files and `--set` accept them.
        build: Creates the plugin from those settings. For the roles PLAIN and STRATEGY, it also receives
            Avalanche's standard keyword arguments and returns the strategy.
        search_specs: The main hyperparameters. `tune` searches the first that has a value.
        get_storage: Maps the trained plugin or strategy to the state that counts as its stored bytes.
        alternatives: Two mutually exclusive settings.
        excludes: The names of incompatible parts.
        aliases: Other accepted names of the part.
        is_slow: A parallel study starts such runs first, so that no worker waits for them at the end.
        revision: When the algorithm changes, set it above that of every part, so that stored runs are not reused.
    """

    name: str
    role: Role
    settings: type[StrictModel]
    build: Callable[..., Any]
    search_specs: tuple[SearchSpec, ...] = ()
    get_storage: Callable[[Any], Storage] | None = None
    alternatives: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    is_slow: bool = False
    revision: int = 1

    @property
    def is_strategy(self) -> bool:
        return self.role in (Role.PLAIN, Role.STRATEGY)


PARTS: dict[str, Part] = {}


def register(
    name: str, role: Role, settings: type[StrictModel] = StrictModel, **fields: Any
) -> Callable[[Build], Build]:
    """Registers the decorated function as a part's `build`. The arguments are the fields of `Part`."""

    def add_part(build: Build) -> Build:
        if name in PARTS:
            raise TypeError(f"The method part '{name}' is registered twice.")
        PARTS[name] = Part(name, role, settings, build, **fields)
        return build

    return add_part


def find_part(text: str) -> Part:
    name = text.strip().lower().replace("_", "-")
    for part in PARTS.values():
        if name == part.name or name in part.aliases:
            return part
    raise create_unknown_name_error("method", name, PARTS)


def has_slow_part(parts: Iterable[str]) -> bool:
    return any(name in PARTS and PARTS[name].is_slow for name in parts)


def get_revision(parts: Iterable[str]) -> int:
    """Returns the revision of a method, which is the highest of its built-in parts."""
    return max((PARTS[name].revision for name in parts if name in PARTS), default=1)


def is_user_defined(part: str) -> bool:
    """Whether `part` is a reference to user code, such as `file.py:Name`."""
    return ":" in part


def check_parts_compatible(method: str, parts: Sequence[Part]) -> None:
    names = {part.name for part in parts}
    for role in _ONE_PER_METHOD:
        if len(conflicts := [part.name for part in parts if part.role is role]) > 1:
            raise ValueError(f"The method '{method}' can have only one of {' and '.join(conflicts)}.")
    for part in parts:
        if conflicts := sorted(names.intersection(part.excludes)):
            raise ValueError(f"The method '{method}' can have only one of {part.name} and {conflicts[0]}.")
        if "joint" in names and part.role not in _JOINT_COMPATIBLE_ROLES:
            raise ValueError(f"joint trains on all tasks at once, so it cannot be combined with {part.name}.")


def parse_parts(method: str) -> tuple[str, ...]:
    """Splits a method such as "GPM+K" into parts, sorted by role. User-defined parts come last, in input order."""
    terms = [term.strip() for term in re.sub(r"(?i)\bder\+\+", "der", method).split("+")]
    user_parts = list(dict.fromkeys(filter(is_user_defined, terms)))
    builtin_names = {find_part(term).name for term in terms if not is_user_defined(term)}
    if user_parts or len(builtin_names) > 1:
        builtin_names.discard("naive")
    parts = sorted((part for part in PARTS.values() if part.name in builtin_names), key=lambda part: part.role)
    check_parts_compatible(method, parts)
    return (*(part.name for part in parts), *user_parts)
