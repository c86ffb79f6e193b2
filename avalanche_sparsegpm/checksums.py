"""Content checksums that are identical in every process and on every device."""

import functools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence, Set
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from xxhash import xxh3_128

from .formats.aliases import PACKAGE_NAME
from .formats.pickle_support import Stored, collect_stored_fields

_MAX_OBJECT_DEPTH = 4  # bounds the recursion on reference cycles

# A run with a user-defined part is named after that part's checksum, which covers class and attribute names. Built-in
# objects are therefore hashed under fixed names: the keys of `stored_fields`, and these for everything else.
_HASHED_CLASS_NAMES = {"ModelFingerprint": "Identity", "WarningRegistry": "Notices"}
_HASHED_ATTRIBUTE_NAMES = {
    "Coverage": {"active_rows": "rows", "embedding_rows": "lookups", "permanently_frozen": "pinned"},
    "ModelFingerprint": {"_accepted": "_latest", "_weight_references": "_parameters"},
    "ModuleGates": {"bypassed": "open", "call_index": "position"},
    "ProjectionMemory": {"_active_context": "_block", "fingerprint": "identity"},
}


def compute_checksum(value: Any) -> str:
    """Hashes scalars, arrays, tensors and images, nested in containers and other objects."""
    digest = xxh3_128()
    for chunk in _serialize_value(value, 0):
        digest.update(chunk)
    return digest.hexdigest()


def _serialize_value(value: Any, depth: int) -> Iterator[Any]:
    if value is None or isinstance(value, str | bytes | int | float | range | np.generic | torch.dtype):
        yield f"{value!r};".encode(errors="backslashreplace")
    elif isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        yield f"{value.dtype}{list(value.shape)}".encode()
        yield value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray | Image.Image):
        array = np.ascontiguousarray(value)
        yield f"{array.dtype}{array.shape}".encode()
        yield repr(array.tolist()).encode() if array.dtype.hasobject else array.view(np.uint8)
    else:
        yield b"["
        is_container = isinstance(value, Mapping | Sequence | Set)
        for member in _get_members(value) if depth <= _MAX_OBJECT_DEPTH else ():
            yield from _serialize_value(member, depth if is_container else depth + 1)
        yield b"]"


def _get_members(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, Set):
        return sorted(compute_checksum(member) for member in value)
    if isinstance(value, Sequence):
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        return value.__qualname__, [cell.cell_contents for cell in value.__closure__ or ()]
    if isinstance(value, os.PathLike | logging.Logger):  # paths and loggers do not affect results
        return ()
    if isinstance(value, type | ModuleType) or not hasattr(value, "__dict__"):
        return (getattr(value, "__name__", type(value).__name__),)
    # torch keys its hook dictionaries by a process-wide counter, which is not reproducible.
    attributes = {name: member for name, member in vars(value).items() if "_hooks" not in name}
    class_name, hashed_names = _get_hashed_names(type(value))
    return class_name, {hashed_names.get(name, name): member for name, member in attributes.items()}


def _get_hashed_names(cls: type) -> tuple[str, dict[str, str]]:
    """Returns the name under which `cls` is hashed, and the hashed name of each attribute that has a fixed one."""
    names = {name: key for key, name in collect_stored_fields(cls).items()} if issubclass(cls, Stored) else {}
    if not cls.__module__.startswith(f"{PACKAGE_NAME}."):
        return cls.__qualname__, names
    class_name = cls.__qualname__
    return _HASHED_CLASS_NAMES.get(class_name, class_name), names | _HASHED_ATTRIBUTE_NAMES.get(class_name, {})
