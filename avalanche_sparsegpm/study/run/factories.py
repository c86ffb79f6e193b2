"""Builds the benchmark streams and the model of a run."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from ...benchmarks.loading.batched import Normalization
from ...benchmarks.loading.scenario import draw_validation_mask
from ...plugins.avalanche_internals import copy_with_dataset
from ...plugins.strategy import Experience
from ..spec.benchmark_presets import get_preset
from ..spec.images import Images
from ..spec.run import Run
from . import avalanche_benchmarks
from .arguments import call_factory, get_parameters
from .image_transforms import build_dataset_transform
from .seeding import seed_global_generators
from .user_code import USER_CODE, is_builtin

_ROOT_NAMES = ("root", "dataset_root", "data_root")


class Streams(NamedTuple):
    """The experiences of one run.

    Attributes:
        scored: The test stream, or the validation stream when tuning.
        sources: The benchmark's experiences, before the study's image settings are applied.
    """

    train: list[Experience]
    valid: list[Experience]
    scored: list[Experience]
    sources: list[Experience]


def subset_experience(experience: Experience, indices: list[int]) -> Experience:
    """Returns a copy of `experience` with only the samples at `indices`."""
    return copy_with_dataset(experience, experience.dataset.subset(indices))


def resolve_benchmark_options(run: Run) -> dict[str, Any]:
    """Resolves the path options relative to `run.folder`."""
    paths = {
        key: run.folder / Path(value).expanduser()
        for key, value in run.benchmark_options.items()
        if key in ("classes", *_ROOT_NAMES) and isinstance(value, str)
    }
    return run.benchmark_options | paths


def get_data_directory(run: Run) -> Path | None:
    options = resolve_benchmark_options(run)
    return run.data_root or next((options[name] for name in _ROOT_NAMES if name in options), None)


def _call_benchmark(factory: Callable[..., Any], run: Run, device: str) -> Any:
    parameters, options = get_parameters(factory), resolve_benchmark_options(run)
    available = {"seed": run.seed, "n_experiences": run.experiences, "validation": run.validation, "device": device}
    if (size := run.images.get("image_size")) != options.get("image_size"):
        available["image_size"] = size
    study_arguments = {name: value for name, value in available.items() if name in parameters and value is not None}
    if run.data_root is not None:
        root_name = next((name for name in _ROOT_NAMES if name in parameters), None)
        if root_name is None:
            raise ValueError(f"{run.benchmark} has no argument root or dataset_root. Remove data_root (--data-root).")
        options[root_name] = run.data_root
    if not avalanche_benchmarks.is_classic(run):
        return call_factory(factory, run.benchmark, options, study_arguments)
    try:
        return call_factory(
            factory,
            run.benchmark,
            avalanche_benchmarks.build_transform_arguments(factory, run) | options,
            study_arguments,
        )
    except (RuntimeError, AssertionError) as error:  # Avalanche raises these for missing data and invalid arguments
        raise ValueError(f"{run.benchmark} cannot be built: {error}. Check its options and --data-root.") from error


def _split_test_set_by_class(train: Sequence[Experience], test_experience: Experience) -> list[Experience]:
    """Splits a single test set, such as CORe50's, by the classes of each training experience."""
    targets = np.array([int(target) for target in test_experience.dataset.targets])
    classes = [[int(target) for target in experience.dataset.targets.uniques] for experience in train]
    return [
        subset_experience(test_experience, np.flatnonzero(np.isin(targets, task_classes)).tolist())
        for task_classes in classes
    ]


def _split_off_validation(train: Sequence[Experience], run: Run) -> tuple[list[Experience], list[Experience]]:
    rng = np.random.default_rng([run.seed, 1])
    remaining, valid = [], []
    for experience in train:
        mask = draw_validation_mask(len(experience.dataset), run.validation, rng)
        remaining.append(subset_experience(experience, np.flatnonzero(~mask).tolist()))
        valid.append(subset_experience(experience, np.flatnonzero(mask).tolist()))
    return remaining, valid


def _apply_image_settings(streams: Streams, run: Run, source_normalization: Normalization | None) -> Streams:
    sample = streams.train[0].dataset.eval()[0][0]
    transform_dataset = build_dataset_transform(Images(**run.images), sample, source_normalization)
    if transform_dataset is None:
        return streams

    def transform_stream(stream: list[Experience]) -> list[Experience]:
        return [copy_with_dataset(experience, transform_dataset(experience.dataset)) for experience in stream]

    return Streams(
        transform_stream(streams.train),
        transform_stream(streams.valid),
        transform_stream(streams.scored),
        streams.sources,
    )


def build_streams(run: Run, device: str) -> Streams:
    factory = USER_CODE.load_callable(get_preset(run.benchmark).benchmark, run.folder)
    seed_global_generators(run.seed)
    benchmark = _call_benchmark(factory, run, device)
    train, valid, test = (
        list(getattr(benchmark, f"{name}_stream", ()))[: run.experiences] for name in ("train", "valid", "test")
    )
    if avalanche_benchmarks.is_classic(run) and len(benchmark.test_stream) == 1 < len(benchmark.train_stream):
        test = _split_test_set_by_class(train, test[0])
    if not train or len(test) != len(train) or len(train) < (run.experiences or 0):
        raise ValueError(
            f"The benchmark has {len(train)} training and {len(test)} test experiences. A study needs one test "
            f"experience for each, and at least {run.experiences or 1}."
        )
    if run.validation and not valid:
        train, valid = _split_off_validation(train, run)
    scored = valid if run.scored_on == "valid" else test
    streams = Streams(train, valid, scored, [*train, *valid, *(test if run.scored_on == "test" else [])])
    if not run.images:
        return streams
    if avalanche_benchmarks.is_classic(run):
        return _apply_image_settings(streams, run, avalanche_benchmarks.get_default_normalization(factory))
    return _apply_image_settings(streams, run, getattr(benchmark, "normalization", None))


def _load_model_factory(run: Run) -> Callable[..., Any]:
    package, _, name = run.model.partition(":")
    if package != "timm" or name == "create_model":
        return USER_CODE.load_callable(run.model, run.folder)
    create_model = USER_CODE.load_callable("timm:create_model", run.folder)
    if not importlib.import_module("timm").is_model(name):
        raise ValueError(f"timm has no model '{name}'. timm.list_models() lists the valid names.")
    return partial(create_model, name)


def build_model(run: Run) -> nn.Module:
    """Builds the model. Its initial weights depend on `run.seed` and not on the method."""
    factory = _load_model_factory(run)
    seed_global_generators(run.seed)
    options = run.model_options | ({"dropout": True} if run.own_dropout else {})
    with nullcontext() if is_builtin(run.model) else USER_CODE.factory_inputs.track_reads():
        model = call_factory(factory, run.model, options, {})
    if not isinstance(model, nn.Module):
        raise ValueError(f"'{run.model}' must return a torch module, not {type(model).__name__}.")
    return model
