"""Imports `file.py:name` and `package.module:name` references, and tracks the checksums of loaded code."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from ...argument_validation import create_unknown_name_error
from ...checksums import compute_checksum
from ..external_inputs import InputTracker
from .seeding import seed_global_generators
from .source_files import Sources, find_origin, find_sources, is_installed

_PACKAGE_NAME = __name__.partition(".")[0]


class _LoadedModule(NamedTuple):
    module: ModuleType
    checksum: str
    files: set[Path]


def is_builtin(reference: str) -> bool:
    return reference.startswith(f"{_PACKAGE_NAME}.") and not _split_reference(reference)[0].endswith(".py")


def _split_reference(reference: str) -> tuple[str, str]:
    location, _, name = reference.rpartition(":")
    if not location:
        raise ValueError(f"'{reference}' should look like 'package.module:name' or 'file.py:name'.")
    return location, name


@cache  # an installed package is never reloaded, so the first checksum matches the loaded code
def _compute_package_checksum(origin: Path) -> str:
    files = sorted(origin.rglob("*.py")) if origin.is_dir() else [origin]
    return compute_checksum([xxh3_128_hexdigest(path.read_bytes()) for path in files])


class UserCode:
    """The user modules loaded in this process. They can be unloaded, because a cluster worker outlives studies.

    Attributes:
        inputs: The files and environment variables that the loaded modules have read.
        factory_inputs: Those that they have read while a model was built.
    """

    def __init__(self) -> None:
        self.inputs, self.factory_inputs = InputTracker(), InputTracker()
        self._loaded: dict[tuple[Path, str], _LoadedModule] = {}
        self._origins: dict[str, Path] = {}
        self._initial_import_state: tuple[set[str], list[str]] | None = None  # `sys.modules` keys and `sys.path`

    def unload_modules(self) -> None:
        """Makes the next `load_callable` import the files again."""
        if self._initial_import_state is not None:
            names, sys.path[:] = self._initial_import_state
            added = {name for name in sys.modules.keys() - names if "." not in name}
            user_modules = {name for name in added if (origin := find_origin(name)) and not is_installed(origin)}
            for name in [name for name in sys.modules if name.partition(".")[0] in user_modules]:
                del sys.modules[name]
        self._loaded, self._origins, self._initial_import_state = {}, {}, None
        self.inputs, self.factory_inputs = InputTracker(), InputTracker()

    def is_up_to_date(self, code: dict[str, str], directory: Path) -> bool:
        """Whether every loaded module is from `directory` and matches its checksum in `code`, if it has one.

        It is also False if a file or an environment variable has changed since a module read it.
        """
        expected = {_split_reference(reference)[0]: value for reference, value in code.items()}
        has_current_inputs = self.inputs.is_up_to_date() and self.factory_inputs.is_up_to_date()
        return has_current_inputs and all(
            loaded_directory == directory and expected.get(location, loaded.checksum) == loaded.checksum
            for (loaded_directory, location), loaded in self._loaded.items()
        )

    def load_callable(self, reference: str, directory: Path) -> Callable[..., Any]:
        """Returns the function or class that `reference` names, searching `directory` first."""
        location, name = _split_reference(reference)
        module = (
            importlib.import_module(location)
            if is_builtin(reference)
            else self._load_module(reference, directory).module
        )
        if not callable(getattr(module, name, None)):
            raise create_unknown_name_error(
                f"function or class in {location}:", name, [n for n in dir(module) if n[0] != "_"]
            )
        return getattr(module, name)

    def get_checksum(self, reference: str, directory: Path) -> str:
        """Returns the checksum of the source code of `reference` at import time."""
        return self._load_module(reference, directory).checksum

    def list_source_files(self, references: Iterable[str], directory: Path) -> set[Path]:
        return {path for reference in references for path in self._load_module(reference, directory).files}

    def _load_module(self, reference: str, directory: Path) -> _LoadedModule:
        location = _split_reference(reference)[0]
        if self._initial_import_state is None:
            self._initial_import_state = (set(sys.modules), list(sys.path))
        search_directory = str((directory / location).resolve().parent if location.endswith(".py") else directory)
        sys.path[:] = [search_directory, *(entry for entry in sys.path if entry != search_directory)]
        if (directory, location) not in self._loaded:
            try:
                self._loaded[directory, location] = self._import_module(location, directory)
            except (ImportError, SyntaxError, FileNotFoundError) as error:
                raise ValueError(f"'{reference}' cannot be imported from {directory}: {error}.") from error
        return self._loaded[directory, location]

    def _import_module(self, location: str, directory: Path) -> _LoadedModule:
        importlib.invalidate_caches()
        contents = self._hash_sources(find_sources(location, directory))
        seed_global_generators(0)  # a module may use random numbers at import time
        with self.inputs.track_reads():
            is_file = location.endswith(".py")
            module = _import_file(directory, location) if is_file else importlib.import_module(location)
        contents = self._hash_sources(find_sources(location, directory)) | contents  # the import may extend sys.path
        checksum = compute_checksum(sorted((path.name, content) for path, content in contents.items()))
        return _LoadedModule(module, checksum, set(contents))

    def _hash_sources(self, sources: Sources) -> dict[Path, str]:
        for name, origin in sources.origins.items():
            other = (find_origin(name) if name in sys.modules else None) or self._origins.setdefault(name, origin)
            if other != origin:
                raise ValueError(f"{origin} and {other} would both be imported as '{name}'. Rename one of them.")
        for path in sources.files:
            # Python reuses cached bytecode after a same-size edit within the same second.
            with suppress(OSError):
                Path(importlib.util.cache_from_source(str(path))).unlink()
        file_checksums = {path: xxh3_128_hexdigest(path.read_bytes()) for path in sources.files}
        return file_checksums | {origin: _compute_package_checksum(origin) for origin in sources.installed}


def _import_file(directory: Path, location: str) -> ModuleType:
    """Imports under a unique module name that is independent of `directory`, because checkpoints store it."""
    name = f"_study_file_{compute_checksum(location)[:12]}"
    spec = importlib.util.spec_from_file_location(name, (directory / location).resolve())
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


USER_CODE = UserCode()
