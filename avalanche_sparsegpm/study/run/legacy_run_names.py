"""Maps a study's runs to the names under which an earlier release stored them in the output directory."""

import hashlib
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ...atomic_write import write_text_atomically
from ...benchmarks.loading.image_cache import iterate_visible_files
from ..methods.registry import PARTS, Role, is_user_defined
from ..results.result import read_results
from ..spec.benchmark_presets import PRESETS
from ..spec.run import Run, compute_short_hash
from ..spec.settings import Settings
from .factories import build_model, build_streams, get_data_directory
from .job import Job
from .user_code import is_builtin

_DESCRIPTION_FILE = "run.json"
_VERSION1_SETTINGS = {
    *("optimizer", "lr", "momentum", "weight_decay", "schedule", "epochs", "batch_size"),
    *("threshold", "threshold_growth", "samples", "free", "sgp_alpha", "ridge_strength", "kron_strength"),
    *("probe", "temperature", "k", "fraction", "k_at", "alpha", "dropout_at", "nonzeros", "sparsity", "structure"),
    *("ewc_lambda", "er_memory", "gem_patterns", "gem_strength", "agem_patterns", "agem_sample_size"),
}


def write_run_description(job: Job) -> None:
    """Writes the run's group and description next to its checkpoint."""
    write_text_atomically(
        job.unfinished_directory / _DESCRIPTION_FILE, json.dumps([job.run.group, job.run.get_description()])
    )


def _read_stored_descriptions(output_directory: Path) -> dict[str, dict[str, Any]]:
    descriptions = {
        result.group: result.run.get_description() for result in read_results(output_directory) if result.inputs
    }
    for path in output_directory.glob(f"unfinished/*/{_DESCRIPTION_FILE}"):
        with suppress(ValueError, TypeError):  # if the file is corrupt, the run resumes under its current name
            group, description = json.loads(path.read_bytes())
            descriptions[group] = dict(description)
    return descriptions


def _is_same_setup(stored: dict[str, Any], planned: dict[str, Any]) -> bool:
    """A setting missing from `stored` takes its default, which is the behaviour before it was added."""
    settings = stored.get("settings", {})
    if stored | {"settings": None} != planned | {"settings": None}:
        return False
    added = Settings().model_dump(mode="json", include=planned["settings"].keys() - settings.keys())
    return added | settings == planned["settings"]


def _is_version1_reusable(run: Run) -> bool:
    """Version 1 hashed no weights and little user code, so only runs with built-in components are reused."""
    return run.benchmark in PRESETS and is_builtin(run.model) and not any(map(is_user_defined, run.parts))


def _has_changed_since_version1(run: Run) -> bool:
    """Version 1 captured every patch of a convolution, and froze the scales of normalization layers."""
    convolutional = run.benchmark in PRESETS and PRESETS[run.benchmark].sized_model
    return convolutional and any(PARTS[part].role is Role.RULE for part in run.parts if not is_user_defined(part))


def _get_data_mtime(run: Run) -> float:
    """Version 1 hashed only a few samples, so its files are valid only if they are newer than all the data."""
    root = get_data_directory(run)
    if root is None:
        return 0.0
    directory = root / "MNIST" if run.benchmark.endswith("-mnist") else root
    return max((path.stat().st_mtime for path in iterate_visible_files(directory) if path.exists()), default=0.0)


def _get_oldest_mtimes(output_directory: Path) -> dict[str, float]:
    """Returns the modification time of the oldest result or checkpoint of each group."""
    files = [(path.stem, path) for path in output_directory.glob("runs/*.json")]
    files += [(path.parent.name, path) for path in output_directory.glob("unfinished/*/checkpoint.pt")]
    mtimes: dict[str, float] = {}
    for name, path in files:
        group = name.rpartition("_seed")[0]
        mtimes[group] = min(path.stat().st_mtime, mtimes.get(group, math.inf))
    return mtimes


def _compute_version1_fingerprint(run: Run) -> str:
    base_run = run.model_copy(update={"seed": 0})
    streams, model = build_streams(base_run, "cpu"), build_model(base_run)
    digest = hashlib.sha256(repr([(name, list(p.shape)) for name, p in model.named_parameters()]).encode())
    for experience in (*streams.train, *streams.scored):
        dataset = experience.dataset
        digest.update(str(len(dataset)).encode())
        for index in range(0, len(dataset), max(1, len(dataset) // 8)):
            for value in dataset[index][:2]:
                digest.update(torch.as_tensor(value).mul(16).long().numpy().tobytes())
    return digest.hexdigest()[:12]


def _compute_version1_name(run: Run, fingerprint: str) -> str | None:
    planned = run.get_description()
    stored = planned | {"settings": {k: v for k, v in planned["settings"].items() if k in _VERSION1_SETTINGS}}
    if not _is_same_setup(stored, planned):
        return None
    del stored["options"], stored["images"]
    return f"{'-'.join(run.parts)}_{compute_short_hash(stored | {'fingerprint': fingerprint})}"


def _find_version1_names(runs: Sequence[Run], group_mtimes: dict[str, float]) -> dict[str, str]:
    """Maps current group names to the version-1 names that occur in `group_mtimes`."""
    runs = list(filter(_is_version1_reusable, runs))
    if not runs or not group_mtimes:
        return {}
    fingerprint, data_mtime = _compute_version1_fingerprint(runs[0]), _get_data_mtime(runs[0])
    names = {run.group: _compute_version1_name(run, fingerprint) for run in runs}
    return {group: name for group, name in names.items() if name in group_mtimes and group_mtimes[name] >= data_mtime}


def apply_stored_names(runs: Sequence[Run], output_directory: Path) -> list[Run]:
    """Returns `runs` with `stored_group` set to the name that `output_directory` already has for each."""
    stored, groups = _read_stored_descriptions(output_directory), {run.group: run for run in runs}
    undescribed = {group: mtime for group, mtime in _get_oldest_mtimes(output_directory).items() if group not in stored}
    names = _find_version1_names(list(groups.values()), undescribed)
    for group, run in groups.items():
        if (
            group in names
            and _has_changed_since_version1(run)
            and not any(output_directory.glob(f"unfinished/{names[group]}_*"))
        ):
            del names[group]  # an unfinished version-1 run may resume, but a finished one is not reused
        planned = run.get_description()
        if matches := [name for name, description in stored.items() if _is_same_setup(description, planned)]:
            names[group] = group if group in matches else matches[0]
    return [run.model_copy(update={"stored_group": names.get(run.group)}) for run in runs]
