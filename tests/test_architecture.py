"""The import direction that docs/code.md describes. Imports in functions and under TYPE_CHECKING count too."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE_NAME = "avalanche_sparsegpm"
PACKAGE_DIRECTORY = Path(__file__).parents[1] / PACKAGE_NAME
# A module imports only from its own entry and from earlier lines. It belongs to the longest entry that contains it.
LAYERS = (
    ("argument_validation", "atomic_write", "cache_directory", "formats"),
    ("checksums", "core.hyperparameters", "core.torch_internals", "core.transient_hook", "core.user_warnings"),
    ("core.distributed", "core.graph_capture", "core.optimizers", "core.precision", "core.weight_overlay"),
    ("core.linalg", "core.weight_preview"),
    ("core.layers", "core.step_stages"),
    ("core.tracing",),
    ("core.step_coordinator", "core.underfitting", "core.objective"),
    ("core.curvature",),
    ("core.constraints",),
    ("core.rules", "core.weight_snapshot"),
    ("core.distillation",),
    ("core.projection", "core.head", "core.gates", "core.thresholding", "core.inference"),
    ("core.describe",),
    ("plugins.strategy",),
    ("plugins.avalanche_internals",),
    ("plugins.base",),
    ("plugins", "huggingface", "benchmarks"),
    ("study",),
    ("cli",),
    ("__main__",),
)
SAME_LAYER_IMPORTS = {("core.inference", "core.gates")}
LAYER_INDICES = {entry: index for index, entries in enumerate(LAYERS) for entry in entries}
MODULE_PATHS = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
}


@cache
def list_imports(module):
    """The absolute names of the modules that `module` imports, external ones included."""
    path = MODULE_PATHS[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    imported = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            candidates = (f"{source}.{alias.name}" for alias in node.names)
            imported |= {name if name in MODULE_PATHS else source for name in candidates}
    return imported


def list_internal_imports(module):
    return {name for name in list_imports(module) if name.partition(".")[0] == PACKAGE_NAME}


def find_layer_entry(module):
    if module == PACKAGE_NAME:  # its lazy attributes include the plugins
        return "plugins"
    entries = [entry for entry in LAYER_INDICES if f"{module}.".startswith(f"{PACKAGE_NAME}.{entry}.")]
    assert entries, f"Add {module} to LAYERS and to docs/code.md."
    return max(entries, key=len)


def is_allowed_import(module, imported):
    entry, imported_entry = find_layer_entry(module), find_layer_entry(imported)
    if entry == imported_entry or (entry, imported_entry) in SAME_LAYER_IMPORTS:
        return True
    return LAYER_INDICES[imported_entry] < LAYER_INDICES[entry]


def test_modules_import_only_from_lower_layers():
    imports = [(module, imported) for module in MODULE_PATHS for imported in sorted(list_internal_imports(module))]
    violations = [" imports ".join(pair) for pair in imports if not is_allowed_import(*pair)]
    assert not violations, "\n".join(violations)


@pytest.mark.parametrize("package", ["head", "gates", "thresholding", "inference"])
def test_layer_table_separates_package_from_projection(package):
    modules = f"{PACKAGE_NAME}.core.{package}.example", f"{PACKAGE_NAME}.core.projection.memory"
    assert not is_allowed_import(*modules)
    assert not is_allowed_import(*reversed(modules))


def test_imports_name_real_modules_and_no_aliases():
    assert set().union(*map(list_internal_imports, MODULE_PATHS)) - MODULE_PATHS.keys() == set()


def test_module_graph_has_no_cycle():
    TopologicalSorter({module: list_internal_imports(module) for module in MODULE_PATHS}).prepare()


def test_core_and_lower_layers_do_not_import_avalanche():
    modules = [module for module in MODULE_PATHS if module != f"{PACKAGE_NAME}.core"]
    core_modules = [
        module for module in modules if LAYER_INDICES[find_layer_entry(module)] <= LAYER_INDICES["core.describe"]
    ]
    packages = {(module, name.partition(".")[0]) for module in core_modules for name in list_imports(module)}
    assert [module for module, package in packages if package == "avalanche"] == []
