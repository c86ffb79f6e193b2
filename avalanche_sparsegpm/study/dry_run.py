"""The dry run before training: detects invalid settings and missing data, and computes input checksums."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from ..checksums import compute_checksum
from ..plugins.avalanche_internals import begin_experience
from ..plugins.strategy import Strategy
from .methods.registry import is_user_defined
from .methods.strategy_factory import get_plugin_revision
from .methods.user_defined import create_user_parts
from .run import input_checksums
from .run.factories import build_model, build_streams, subset_experience
from .run.image_transforms import get_model_image_settings
from .run.training import create_strategy
from .run.user_code import USER_CODE, is_builtin
from .spec.benchmark_presets import PRESETS
from .spec.run import InputChecksums, Run


def check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device '{device}' cannot be used: {str(error).splitlines()[0]}") from error


class _ModelDryRun:
    """Checks runs that share a benchmark and model. Each seed's data are read once."""

    def __init__(self, example: Run) -> None:
        base_run = example.model_copy(update={"seed": 0, "own_dropout": False, "method": "naive"})
        if base_run.benchmark in PRESETS or is_builtin(
            base_run.benchmark
        ):  # a user-defined benchmark preprocesses its images
            base_run = base_run.model_copy(
                update={"images": get_model_image_settings(build_model(base_run), base_run) | base_run.images}
            )
        self._streams = build_streams(base_run, "cpu")
        self._resolved_fields = {"experiences": len(self._streams.train), "images": base_run.images}
        self._base_run = base_run.model_copy(update=self._resolved_fields)
        self._shared_inputs_by_seed: dict[int, InputChecksums] = {}
        self._model_values_by_seed: dict[int, str | None] = {}

    def _get_shared_inputs(self, seed: int) -> InputChecksums:
        if seed not in self._shared_inputs_by_seed:
            run = self._base_run.model_copy(update={"seed": seed})
            streams, model = self._streams if seed == 0 else build_streams(run, "cpu"), build_model(run)
            self._model_values_by_seed[seed] = input_checksums.compute_model_values_checksum(run, model)
            self._shared_inputs_by_seed[seed] = InputChecksums(
                data=input_checksums.compute_data_checksum(run, streams),
                weights=input_checksums.compute_weights_checksum(run, model),
                code=input_checksums.compute_code_checksums(run),
                attributes=input_checksums.compute_attributes_checksum(run, model),
            )
        return self._shared_inputs_by_seed[seed]

    def _compute_inputs(self, run: Run, seed: int) -> InputChecksums:
        shared = self._get_shared_inputs(seed)
        if not any(map(is_user_defined, run.parts)):
            return shared
        instances = [
            user_part.instance for user_part in create_user_parts(run.model_copy(update={"seed": seed})).values()
        ]
        updates = {
            "code": input_checksums.compute_code_checksums(run),
            "attributes": compute_checksum([shared.attributes, instances]),
        }
        return shared.model_copy(update=updates)

    def _check_setup(self, strategy: Strategy) -> None:
        """Initializes `strategy` up to its first training step, and evaluates the model on one batch."""
        first_experience = self._streams.train[0]
        experience = subset_experience(first_experience, list(range(min(2, len(first_experience.dataset)))))
        with warnings.catch_warnings(record=True):  # Avalanche's warnings bypass the filters
            warnings.simplefilter("ignore")
            try:
                begin_experience(strategy, experience)
                strategy.eval(experience)
            except (RuntimeError, IndexError) as error:
                raise ValueError(f"The model does not fit the benchmark's data: {error}") from error

    def _compute_fingerprint(self, run: Run) -> str:
        shared, inputs = self._get_shared_inputs(0), self._compute_inputs(run, 0)
        return shared.checksum if inputs == shared else f"{shared.checksum}-{inputs.checksum}"

    def identify_runs(self, runs: Sequence[Run]) -> list[Run]:
        runs = [run.model_copy(update=self._resolved_fields) for run in runs]
        group_fields = {}
        for group, run in {run.group: run for run in runs}.items():
            try:
                model = build_model(run)
                with input_checksums.track_external_inputs(run):
                    strategy = create_strategy(run, model, "cpu")
                    self._check_setup(strategy)
            except ValueError as error:
                raise ValueError(f"{run.method}: {error}") from error
            group_fields[group] = {
                "fingerprint": self._compute_fingerprint(run),
                "revision": max(run.revision, get_plugin_revision(strategy)),
                "has_external_inputs": bool(input_checksums.get_external_inputs(run)),
            }
        return [run.model_copy(update=group_fields[run.group] | self._compute_seed_fields(run)) for run in runs]

    def _compute_seed_fields(self, run: Run) -> dict[str, Any]:
        return {"inputs": self._compute_inputs(run, run.seed), "model_values": self._model_values_by_seed[run.seed]}


class DryRun:
    """Checks the runs of one study, whose methods may have different models."""

    def __init__(self) -> None:
        USER_CODE.unload_modules()
        self._dry_runs_by_model: dict[str, _ModelDryRun] = {}

    def identify_runs(self, runs: Sequence[Run]) -> list[Run]:
        """Checks each method's setup, and returns `runs` with `fingerprint` and `inputs` set."""
        indices_by_model: dict[str, list[int]] = defaultdict(list)
        for index, run in enumerate(runs):
            indices_by_model[run.model_dump_json(include={"model", "model_options"})].append(index)
        identified: dict[int, Run] = {}
        for model, indices in indices_by_model.items():
            if model not in self._dry_runs_by_model:
                self._dry_runs_by_model[model] = _ModelDryRun(runs[indices[0]])
            model_runs = self._dry_runs_by_model[model].identify_runs([runs[index] for index in indices])
            identified.update(zip(indices, model_runs, strict=True))
        return [identified[index] for index in range(len(runs))]


def identify_runs(runs: Sequence[Run]) -> list[Run]:
    return DryRun().identify_runs(runs)
