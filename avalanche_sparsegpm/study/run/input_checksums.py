"""Checksums of the data, model and code of a run."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from ...benchmarks.loading.batched import BatchedDataset
from ...checksums import compute_checksum
from ..methods.registry import is_user_defined
from ..spec.benchmark_presets import get_preset
from ..spec.run import Run
from . import avalanche_benchmarks
from .factories import Streams, build_streams, get_data_directory
from .model_values import compute_values_checksum
from .seeding import seed_global_generators
from .user_code import USER_CODE, is_builtin

_AUGMENTED_SAMPLES = 8
_MODULE_INTERNALS = set(vars(nn.Module()))


def _compute_dataset_checksum(dataset: Any) -> str:
    if isinstance(dataset, BatchedDataset) and (contents := dataset.get_checksum_inputs()) is not None:
        return compute_checksum(contents)
    eval_dataset, train_dataset = dataset.eval(), dataset.train()
    samples = [compute_checksum(eval_dataset[index]) for index in range(len(eval_dataset))]
    samples += [compute_checksum(train_dataset[index]) for index in range(min(len(train_dataset), _AUGMENTED_SAMPLES))]
    return compute_checksum(samples)


def compute_data_checksum(run: Run, streams: Streams) -> str:
    """Hashes every sample that the run trains or is scored on. The data's path has no effect."""
    arrays = avalanche_benchmarks.load_source_arrays(run, get_data_directory(run))
    if arrays is not None:
        return compute_checksum(arrays)
    seed_global_generators(0)  # transforms may draw random numbers
    return compute_checksum([_compute_dataset_checksum(experience.dataset) for experience in streams.sources])


def compute_weights_checksum(run: Run, model: nn.Module) -> str:
    """Returns "" for a built-in model: its options and seed identify it, identically on every machine."""
    return (
        "" if is_builtin(run.model) else compute_checksum([dict(model.named_parameters()), dict(model.named_buffers())])
    )


def compute_attributes_checksum(run: Run, model: nn.Module) -> str:
    """Hashes the modules' types and attributes, such as a dropout rate that was read from a file."""
    if is_builtin(run.model):
        return ""
    descriptions = []
    for name, module in model.named_modules():
        attributes = {key: value for key, value in vars(module).items() if key not in _MODULE_INTERNALS}
        descriptions.append((name, type(module).__qualname__, attributes))
    return compute_checksum(descriptions)


def compute_code_checksums(run: Run) -> dict[str, str]:
    references = [get_preset(run.benchmark).benchmark, run.model, *filter(is_user_defined, run.parts)]
    return {name: USER_CODE.get_checksum(name, run.folder) for name in references if not is_builtin(name)}


def _list_user_references(run: Run) -> list[str]:
    """Excludes the benchmark, because the data checksum covers whatever it reads."""
    return [name for name in (run.model, *filter(is_user_defined, run.parts)) if not is_builtin(name)]


def track_external_inputs(run: Run) -> AbstractContextManager[None]:
    return USER_CODE.inputs.track_reads() if _list_user_references(run) else nullcontext()


def get_external_inputs(run: Run) -> dict[str, str]:
    """Returns the checksums of the files and environment variables that the run's user code has read so far."""
    readers = USER_CODE.list_source_files(_list_user_references(run), run.folder)
    # A part may use a value that a module has cached for the model's factory.
    part_readers = USER_CODE.list_source_files(filter(is_user_defined, run.parts), run.folder)
    shared = USER_CODE.factory_inputs.get_checksums(part_readers, run.folder)
    return shared | USER_CODE.inputs.get_checksums(readers, run.folder)


def compute_model_values_checksum(run: Run, model: nn.Module) -> str | None:
    """Returns None unless the model's factory has read a file or an environment variable.

    Those inputs are compared by their effect on the model, so that a file of weights can be moved.
    """
    readers = USER_CODE.list_source_files([] if is_builtin(run.model) else [run.model], run.folder)
    return compute_values_checksum(model) if USER_CODE.factory_inputs.get_checksums(readers, run.folder) else None


def _create_changed_input_error(subject: str) -> ValueError:
    return ValueError(
        f"{subject} not the same as when the study started. Run the study again. If this repeats, make sure that "
        "all randomness derives from the seed, and that all workers have the same files and packages."
    )


def load_run_code(run: Run) -> None:
    """Loads the user's code, and verifies that it matches the checksums in `run.inputs.code`."""
    if run.inputs is None:
        return
    if not USER_CODE.is_up_to_date(run.inputs.code, run.folder):
        USER_CODE.unload_modules()
    for reference, actual in compute_code_checksums(run).items():
        if actual != run.inputs.code[reference]:
            raise _create_changed_input_error(f"The source code of '{reference}' is")


def check_inputs(run: Run, streams: Streams, model: nn.Module, device: str) -> None:
    """Raises a ValueError if the data or initial weights do not match the checksums in `run.inputs`."""
    if run.inputs is None:
        return
    if compute_weights_checksum(run, model) != run.inputs.weights:
        raise _create_changed_input_error("The model's initial weights are")
    if device != "cpu" and not is_builtin(get_preset(run.benchmark).benchmark):
        streams = build_streams(run, "cpu")  # values may differ between devices
    if compute_data_checksum(run, streams) != run.inputs.data:
        raise _create_changed_input_error("The data are")
