"""Records the files and environment variables that user code reads, so that a change invalidates its results.

An input's key is "$NAME" for an environment variable. For a file it is the path, which is relative to the study's
directory if the file is inside it.
"""

import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

from xxhash import xxh3_128, xxh3_128_hexdigest

from ..formats.aliases import PACKAGE_NAME
from .run.source_files import is_installed

_MISSING = "missing"
_SYSTEM_DIRECTORIES = ("/dev/", "/proc/", "/sys/")
_LIBRARY_READERS = ("importlib.", "_frozen_importlib", "linecache.")  # these open source files
_DATA_READERS = ("torch.utils.data.", "avalanche.benchmarks.")  # the data checksum covers every sample
_ENVIRONMENT_WRAPPERS = ("os", "collections.abc")


def compute_input_checksum(key: str, directory: Path) -> str:
    if key.startswith("$"):
        value = os.environ.get(key[1:])
        return _MISSING if value is None else xxh3_128_hexdigest(os.fsencode(value))
    if not os.path.isfile(path := directory / key):
        return _MISSING
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxh3_128).hexdigest()
    except OSError:
        return _MISSING


def are_inputs_unchanged(checksums: Mapping[str, str], directory: Path) -> bool:
    return all(compute_input_checksum(key, directory) == checksum for key, checksum in checksums.items())


def _get_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@cache
def resolve_user_file(filename: str) -> Path | None:
    """Returns the path of a code object's `filename`, or None if the code is generated or installed."""
    path = Path(filename).resolve()
    return None if filename.startswith("<") or is_installed(path) else path


def _find_file_reader(frame: FrameType | None) -> Path | None:
    """Returns the innermost user source file among the frames that are nested in this package's last call."""
    reader = None
    while frame is not None and not (module := f"{_get_module_name(frame)}.").startswith(f"{PACKAGE_NAME}."):
        if module.startswith(_DATA_READERS) or (reader is None and module.startswith(_LIBRARY_READERS)):
            return None
        reader = reader or resolve_user_file(frame.f_code.co_filename)
        frame = frame.f_back
    return reader


class InputTracker:
    """Keeps each input's checksum from its first read, because user code may cache the value for later runs."""

    _active: "InputTracker | None" = None

    def __init__(self) -> None:
        self._checksums: dict[str, str] = {}
        self._keys_by_reader: dict[Path, set[str]] = defaultdict(set)
        self._written_paths: set[str] = set()

    @contextmanager
    def track_reads(self) -> Iterator[None]:
        """Suspends any other tracker for the duration of the block."""
        _install_audit_hook()
        with patch.object(InputTracker, "_active", self), patch.object(type(os.environ), "__getitem__", _read_variable):
            yield

    def record_read(self, key: str, reader: Path) -> None:
        self._keys_by_reader[reader].add(key)
        if key not in self._checksums:
            self._checksums[key] = compute_input_checksum(key, Path())

    def record_open(self, path: str, flags: int, reader: Path) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._written_paths.add(path)  # a log or a cache is an output, even if it is also read
        elif not path.startswith(_SYSTEM_DIRECTORIES) and not is_installed(Path(path)):
            self.record_read(path, reader)

    def get_checksums(self, readers: Iterable[Path], directory: Path) -> dict[str, str]:
        """Returns the checksum of each input that the source files `readers` have read, by key."""
        keys = {key for reader in readers for key in self._keys_by_reader.get(reader, ())} - self._written_paths
        prefix = f"{directory}{os.sep}"
        return {
            f"./{key.removeprefix(prefix)}" if key.startswith(prefix) else key: self._checksums[key]
            for key in sorted(keys)
        }

    def is_up_to_date(self) -> bool:
        return are_inputs_unchanged(self.get_checksums(self._keys_by_reader, Path()), Path())


_get_variable = type(os.environ).__getitem__


def _read_variable(environment: Any, name: str) -> str:
    """Replaces `os.environ.__getitem__`, which has no audit event. A library's own lookups are not recorded."""
    frame = sys._getframe(1)
    while _get_module_name(frame) in _ENVIRONMENT_WRAPPERS and frame.f_back is not None:
        frame = frame.f_back
    tracker, is_builtin = InputTracker._active, _get_module_name(frame).startswith(f"{PACKAGE_NAME}.")
    if tracker and not is_builtin and (reader := resolve_user_file(frame.f_code.co_filename)):
        tracker.record_read(f"${os.fsdecode(name)}", reader)
    return _get_variable(environment, name)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (tracker := InputTracker._active) is None or isinstance(arguments[0], int):
        return
    if reader := _find_file_reader(sys._getframe().f_back):
        tracker.record_open(os.path.abspath(os.fsdecode(arguments[0])), arguments[2], reader)


@cache  # an audit hook cannot be removed
def _install_audit_hook() -> None:
    sys.addaudithook(_handle_audit_event)
