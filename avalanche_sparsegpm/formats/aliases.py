"""Every class and function path that a pickle of any version can hold, and where each is defined now.

Users load checkpoints with Avalanche's unpickler, so old paths are resolved by the import system.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE_NAME = __name__.partition(".")[0]

# {stored module: {stored name: "current module:current name"}}, relative to the package. Keys never change.
# Base classes and extension points are listed because dill pickles a script's subclass by value.
ALIASES = {
    # Version 1 only.
    "benchmarks.batched": {
        "BatchedDataset": "benchmarks.loading.batched:BatchedDataset",
        "StoreView": "benchmarks.loading.batched:StoreView",
        "_reopen": "benchmarks.loading.batched:_reopen",
        "collate": "benchmarks.loading.batched:collate",
    },
    "benchmarks.class_list": {"ClassList": "benchmarks.loading.class_list:ClassList"},
    "benchmarks.mnist": {"_PermutedImages": "benchmarks.mnist_permuted:_PermutedImages"},
    "core.attachment": {"_OnFirstCall": "core.gates.gate_set:FirstCall"},
    "core.constraints": {
        "Constraint": "formats.v1_migration:LegacyObject",
        "Held": "formats.v1_migration:LegacyObject",
        "Projection": "formats.v1_migration:LegacyObject",
    },
    "core.coverage": {"Coverage": "formats.v1_migration:LegacyObject"},
    "core.gates": {
        "Gate": "core.gates.gate:Gate",
        "ModuleGates": "core.gates.hook:ModuleGates",
        "Site": "core.gates.gate:Site",
    },
    "core.guard": {
        "FrozenStatistics": "formats.v1_migration:LegacyObject",
        "Guard": "formats.v1_migration:LegacyObject",
    },
    "core.kronecker": {"Kronecker": "core.rules.kronecker:Kronecker", "Shrinkage": "formats.v1_migration:LegacyObject"},
    "core.layers": {"Layer": "core.layers.matrix:Layer", "LayerMatrix": "core.layers.matrix:LayerMatrix"},
    "core.memory": {"ProjectionMemory": "core.projection.memory:ProjectionMemory"},
    "core.rules": {
        "GainRule": "core.rules.spectral_filter_rule:GainRule",
        "Hard": "core.rules.hard:Hard",
        "Ridge": "core.rules.ridge:Ridge",
        "Rule": "core.rules.base:Rule",
        "Scaled": "core.rules.scaled:Scaled",
    },
    "core.shortcut": {"Shortcut": "formats.v1_migration:LegacyObject"},
    "core.sparse_inference": {
        "InferenceLinear": "core.inference.sparse:InferenceLinear",
        "SparseInputLinear": "core.inference.sparse:SparseInputLinear",
    },
    "core.subspace": {"Gain": "formats.v1_migration:LegacyObject"},
    "core.thresholding": {
        "HardThreshold": "core.thresholding.budget:HardThreshold",
        "Part": "formats.v1_migration:LegacyObject",
        "Pool": "formats.v1_migration:LegacyObject",
    },
    "plugins.counting": {"Tally": "formats.v1_migration:LegacyObject"},
    "plugins.gating": {"GatePlugin": "plugins.base.gate_plugin:GatePlugin"},
    "plugins.tasks": {"TaskPlugin": "plugins.base.task_plugin:TaskPlugin"},
    "study.methods": {"AGEM": "study.methods.avalanche_variants:AGEM", "GEM": "study.methods.avalanche_variants:GEM"},
    "study.runner": {"Recorder": "study.run.recorder:Recorder"},
    "study.schedules": {"LinearDecay": "study.run.schedules:LinearDecay", "Plateau": "study.run.schedules:Plateau"},
    # Version 2. Version 1 shares some of these paths.
    "benchmarks.cifar100": {
        "_shift_store": "benchmarks.cifar100:_shift_store",
        "_split_store": "benchmarks.cifar100:_split_store",
    },
    "benchmarks.fast_layers": {
        "Bfloat16Conv2d": "benchmarks.fast_layers:Bfloat16Conv2d",
        "BulkDropout": "benchmarks.fast_layers:BulkDropout",
        "CastingFlatten": "benchmarks.fast_layers:CastingFlatten",
    },
    "benchmarks.image_folders": {"_store": "benchmarks.image_folders:_store"},
    "benchmarks.loading.batched": {
        "BatchedDataset": "benchmarks.loading.batched:BatchedDataset",
        "Sample": "benchmarks.loading.batched:Sample",
        "StoreView": "benchmarks.loading.batched:StoreView",
        "_OnDevice": "benchmarks.loading.batched:_OnDevice",
        "_reopen": "benchmarks.loading.batched:_reopen",
        "collate": "benchmarks.loading.batched:collate",
    },
    "benchmarks.loading.class_list": {"ClassList": "benchmarks.loading.class_list:ClassList"},
    "benchmarks.loading.scenario": {"naturals": "benchmarks.loading.scenario:naturals"},
    "benchmarks.mnist_permuted": {"_PermutedImages": "benchmarks.mnist_permuted:_PermutedImages"},
    "benchmarks.mnist_rotated": {"_RotatedImages": "benchmarks.mnist_rotated:_RotatedImages"},
    "benchmarks.mnist_split": {"_SplitImages": "benchmarks.mnist_split:_SplitImages"},
    "benchmarks.models": {
        "AlexNet": "benchmarks.models:AlexNet",
        "MLP": "benchmarks.models:MLP",
        "MultiHeadAlexNet": "benchmarks.models:MultiHeadAlexNet",
        "_Network": "benchmarks.models:_Network",
    },
    "benchmarks.spiral": {"_Points": "benchmarks.swiss_roll_data:_Points"},
    "core.distillation.distillation": {"Distillation": "core.distillation.distillation:Distillation"},
    "core.gates.dropout": {"HeterogeneousDropout": "core.gates.dropout:HeterogeneousDropout"},
    "core.gates.gate": {"Gate": "core.gates.gate:Gate", "Site": "core.gates.gate:Site"},
    "core.gates.gate_set": {
        "FirstCall": "core.gates.gate_set:FirstCall",
        "refuse_scripting": "core.gates.gate_set:refuse_scripting",
        "refuse_without_gates": "core.gates.gate_set:refuse_without_gates",
    },
    "core.gates.hook": {"ModuleGates": "core.gates.hook:ModuleGates"},
    "core.gates.kwinners": {"KWinners": "core.gates.kwinners:KWinners"},
    "core.gates.method": {"GateMethod": "core.gates.base:GateMethod"},
    "core.head.closed_form": {"ClosedFormHead": "core.head.closed_form:ClosedFormHead"},
    "core.inference.sparse": {
        "InferenceLinear": "core.inference.sparse:InferenceLinear",
        "SparseInputLinear": "core.inference.sparse:SparseInputLinear",
    },
    "core.layers.kind": {
        "LayerKind": "core.layers.registry:LayerKind",
        "Product": "core.layers.registry:Product",
        "register": "core.layers.registry:register",
    },
    "core.notices": {
        "Notices": "core.user_warnings:WarningRegistry",
        "ProjectionNotice": "core.user_warnings:ProjectionNotice",
    },
    "core.projection.capture": {"Capture": "core.curvature.capture:Capture"},
    "core.projection.constraints": {"Constraint": "core.constraints.base:Constraint"},
    "core.projection.memory": {"ProjectionMemory": "core.projection.memory:ProjectionMemory"},
    "core.rules.base": {"Context": "core.curvature.context:Context", "Rule": "core.rules.base:Rule"},
    "core.rules.combined": {"Combined": "core.rules.combined:Combined"},
    "core.rules.elastic": {"ElasticRule": "core.rules.quadratic_penalty:ElasticRule"},
    "core.rules.gain": {
        "GainRule": "core.rules.spectral_filter_rule:GainRule",
        "ThinGainRule": "core.rules.spectral_filter_rule:LowRankGainRule",
    },
    "core.rules.hard": {"Hard": "core.rules.hard:Hard"},
    "core.rules.kronecker": {"Kronecker": "core.rules.kronecker:Kronecker"},
    "core.rules.retention": {"Retention": "core.rules.retention:Retention"},
    "core.rules.ridge": {"Ridge": "core.rules.ridge:Ridge"},
    "core.rules.scaled": {"Scaled": "core.rules.scaled:Scaled"},
    "core.thresholding.budget": {"HardThreshold": "core.thresholding.budget:HardThreshold"},
    "core.transient": {"Transient": "core.transient_hook:TransientHook"},
    "formats.pickles": {"Stored": "formats.pickle_support:Stored"},
    "formats.versions": {"check_checkpoint_version": "formats.versions:check_checkpoint_version"},
    "huggingface.callback": {"ProjectionCallback": "huggingface.callback:ProjectionCallback"},
    "plugins.dropout": {"HeterogeneousDropoutPlugin": "plugins.dropout:HeterogeneousDropoutPlugin"},
    "plugins.gpm": {"GPMPlugin": "plugins.gpm:GPMPlugin"},
    "plugins.head": {"ClosedFormHeadPlugin": "plugins.head:ClosedFormHeadPlugin"},
    "plugins.iht": {"IHTPlugin": "plugins.iht:IHTPlugin"},
    "plugins.kwinners": {"KWinnersPlugin": "plugins.kwinners:KWinnersPlugin"},
    "plugins.mac_metric": {"MACMetric": "plugins.mac_metric:MACMetric"},
    "plugins.retention": {"RetentionPlugin": "plugins.retention:RetentionPlugin"},
    "plugins.training.gating": {"GatePlugin": "plugins.base.gate_plugin:GatePlugin"},
    "plugins.training.solving": {"SolvingPlugin": "plugins.base.head_plugin:HeadPlugin"},
    "plugins.training.tasks": {"TaskPlugin": "plugins.base.task_plugin:TaskPlugin"},
    "study.methods.avalanche_variants": {
        "AGEM": "study.methods.avalanche_variants:AGEM",
        "DER": "study.methods.avalanche_variants:DER",
        "ERACE": "study.methods.avalanche_variants:ERACE",
        "GEM": "study.methods.avalanche_variants:GEM",
        "SI": "study.methods.avalanche_variants:SI",
    },
    "study.run.image_transforms": {"Renormalize": "study.run.image_transforms:Renormalize"},
    "study.run.recorder": {"Recorder": "study.run.recorder:Recorder"},
    "study.run.schedules": {"LinearDecay": "study.run.schedules:LinearDecay", "Plateau": "study.run.schedules:Plateau"},
    "study.run.step_costs": {
        "GatherBatches": "study.run.fast_plugins:GatherBatches",
        "LoggingOnly": "study.run.fast_plugins:LoggingOnly",
        "_GatheredBatches": "study.run.fast_plugins:_GatheredBatches",
    },
}


def create_alias_resolver(module_name: str) -> Callable[[str], Any]:
    """Returns a module-level `__getattr__` that resolves the names that `ALIASES` lists for `module_name`."""
    targets = ALIASES.get(module_name.removeprefix(f"{PACKAGE_NAME}."), {})

    def resolve_alias(name: str) -> Any:
        if name not in targets:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        current_module, _, current_name = targets[name].partition(":")
        return getattr(import_module(f"{PACKAGE_NAME}.{current_module}"), current_name)

    return resolve_alias


class _AliasImporter(MetaPathFinder, Loader):
    """Creates the modules in `ALIASES`, and their parent packages, that no longer exist as files."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != PACKAGE_NAME:
            return None
        is_package = any(stored_module.startswith(f"{module}.") for stored_module in ALIASES)
        return ModuleSpec(name, self, is_package=is_package) if is_package or module in ALIASES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = create_alias_resolver(module.__name__)


def install_alias_importer() -> None:
    sys.meta_path.append(_AliasImporter())  # last, so that it never shadows an existing module
