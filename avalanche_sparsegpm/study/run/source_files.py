"""Finds the source files that user code depends on, by parsing its import statements."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

# Results record these packages' versions. They are not hashed, so an upgrade does not invalidate every study.
_PLATFORM_PACKAGES = ("avalanche", "avalanche_sparsegpm", "numpy", "torch", "torchvision")
_INSTALL_DIRECTORIES = [
    Path(directory).resolve()
    for directory in (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
]
_DYNAMIC_IMPORT_NAMES = {
    "import_module",
    "__import__",
    "exec",
    "spec_from_file_location",
    "SourceFileLoader",
    "run_path",
}


class Sources(NamedTuple):
    """The dependencies of one reference.

    Attributes:
        files: The user's source files.
        installed: The installed packages that those import, each a directory or a file.
        origins: The path of each of the user's top-level modules.
    """

    files: set[Path]
    installed: set[Path]
    origins: dict[str, Path]


@cache
def _list_pip_installed_names(directory: Path) -> set[str]:
    records = (record.read_text(encoding="utf-8") for record in directory.glob("*.dist-info/RECORD"))
    return {line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines()}


def is_installed(origin: Path) -> bool:
    """Also true outside site-packages, for a cluster's environment module or a `pip install --target` directory."""
    if origin.parent.name in ("site-packages", "dist-packages"):
        return True
    return any(map(origin.is_relative_to, _INSTALL_DIRECTORIES)) or origin.name in _list_pip_installed_names(
        origin.parent
    )


def find_origin(name: str) -> Path | None:
    """Returns the file or directory that the top-level module `name` resolves to."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # already imported, and has no `__spec__`
        return None
    if spec is None:
        return None
    locations = list(spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else []))
    return Path(locations[0]).resolve() if locations else None


def _find_module_files(directory: Path, parts: Sequence[str]) -> Iterator[Path]:
    """Yields the files executed by importing the dotted name `parts`. The last part need not be a module."""
    for part in parts:
        candidates = [directory / f"{part}.py", directory / part / "__init__.py", *directory.glob(f"{part}.*so")]
        yield from filter(Path.is_file, candidates)
        directory = directory / part


def _follow_import(name: str, base_directory: Path, sources: Sources) -> None:
    top, *rest = name.split(".")
    siblings = [path for path in (base_directory / top / "__init__.py", base_directory / f"{top}.py") if path.is_file()]
    if top in _PLATFORM_PACKAGES or (top in sys.stdlib_module_names and not siblings):
        return
    if siblings:
        origin: Path | None = (base_directory / top if siblings[0].name == "__init__.py" else siblings[0]).resolve()
    else:
        origin = find_origin(top)
    if origin is None:  # an optional import, or one that will raise its own ImportError
        return
    if is_installed(origin):
        sources.installed.add(origin)
        return
    sources.origins[top] = origin
    entry_file = origin / "__init__.py" if origin.is_dir() else origin
    for path in (*filter(Path.is_file, [entry_file]), *_find_module_files(origin, rest)):
        _scan_file(path, base_directory, sources)


def _scan_file(path: Path, base_directory: Path, sources: Sources) -> None:
    if path in sources.files:
        return
    sources.files.add(path)
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # an extension module, or a syntax error that the import will report
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                _follow_import(alias.name, base_directory, sources)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = ".".join(filter(None, [node.module, alias.name.strip("*")]))
                if node.level == 0:
                    _follow_import(name, base_directory, sources)
                elif node.level <= len(path.parents):
                    for module in _find_module_files(path.parents[node.level - 1], name.split(".")):
                        _scan_file(module, base_directory, sources)
        elif getattr(node, "id", getattr(node, "attr", None)) in _DYNAMIC_IMPORT_NAMES:
            # The target of a dynamic import is unknown, so include every file under the same directory.
            for nearby_path in path.parent.rglob("*.py"):
                if _is_project_file(nearby_path, path.parent):
                    _scan_file(nearby_path, base_directory, sources)


def _is_project_file(path: Path, directory: Path) -> bool:
    parts = path.relative_to(directory).parts
    return path.is_file() and not any(part.startswith(".") or part == "site-packages" for part in parts)


def find_sources(location: str, directory: Path) -> Sources:
    """Finds the transitive imports of `location`: a file, or a dotted name searched in `directory` first."""
    sources = Sources(set(), set(), {})
    if location.endswith(".py"):
        path = (directory / location).resolve()
        _scan_file(path, path.parent, sources)
    else:
        _follow_import(location, directory, sources)
    return sources
