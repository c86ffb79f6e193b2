"""A checksum of the values that a user-defined model can reach, beyond its weights and direct attributes."""

import sys
from collections.abc import Iterable, Mapping
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from ...checksums import compute_checksum
from ...formats.aliases import PACKAGE_NAME
from ..external_inputs import resolve_user_file


def _is_user_module(name: str) -> bool:
    filename = getattr(sys.modules.get(name), "__file__", None)
    return filename is not None and not name.startswith(PACKAGE_NAME) and resolve_user_file(filename) is not None


def _list_attribute_values(owner: Any) -> list[Any]:
    return [value for name, value in getattr(owner, "__dict__", {}).items() if not name.startswith("__")]


def _get_members(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping | list | tuple):
        return value.values() if isinstance(value, Mapping) else value
    if isinstance(value, ModuleType):
        return _list_attribute_values(value) if _is_user_module(value.__name__) else ()
    if isinstance(value, FunctionType):
        global_values = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [value.__defaults__, value.__kwdefaults__, global_values] if _is_user_module(value.__module__) else ()
    if isinstance(value, type):
        return [_list_attribute_values(cls) for cls in value.__mro__ if _is_user_module(cls.__module__)]
    if isinstance(value, nn.Module | SimpleNamespace) or _is_user_module(type(value).__module__):
        slots = [
            slot for cls in type(value).__mro__ for slot in vars(cls).values() if type(slot) is MemberDescriptorType
        ]
        return [type(value), _list_attribute_values(value), [getattr(value, slot.__name__, None) for slot in slots]]
    return ()


def compute_values_checksum(model: nn.Module) -> str:
    """Hashes slots, class attributes, the globals that methods name, and user-defined objects at any depth."""
    leaves, pending = [], [model]
    visited: dict[int, Any] = {}  # holds each object, so that its id is not reused
    while pending:
        value = pending.pop()
        if isinstance(value, str | int | float | Tensor):
            leaves.append(value)
        elif id(value) not in visited:
            visited[id(value)] = value
            pending.extend(_get_members(value))
    return compute_checksum([leaf for leaf in leaves if not isinstance(leaf, nn.Parameter)])
