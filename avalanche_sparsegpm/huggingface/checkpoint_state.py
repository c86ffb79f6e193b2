"""Stores a callback's state in the `Trainer`'s checkpoints.

The `Trainer` writes the weights, the optimizer and then `trainer_state.json`, without which it cannot resume. Next it
starts the hub upload, deletes old checkpoints and calls `on_save`. The state is therefore written from the
`save_to_json` of the run's `TrainerState`. `ExportableState` is called at the same point, but it receives no
directory, and `restore_callback_states_from_checkpoint` would replace the callback with one built from JSON.
"""

import os
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..atomic_write import replace_atomically
from ..checksums import compute_checksum
from ..core.user_warnings import format_names
from ..formats.versions import create_header, read_versioned_state
from .trainer_internals import find_training_call, is_sharded
from .weight_verification import create_weight_record, find_mismatched_weights

_CHECKSUMS_KEY = "sparsegpm checksums"  # in `TrainerState.stateful_callbacks`: the checksum of each state, by file stem


class _SaveHook:
    """Replaces `save_to_json` on one `TrainerState`, and calls the `writers` before the original."""

    def __init__(self, state: TrainerState) -> None:
        self._state = state
        self.writers: dict[str, Callable[[Path], str]] = {}

    def __call__(self, json_path: str) -> None:
        directory = Path(json_path).parent
        if re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-\d+", directory.name):  # `Trainer.save_state` writes elsewhere
            checksums = {file_stem: write(directory) for file_stem, write in self.writers.items()}
            self._state.stateful_callbacks[_CHECKSUMS_KEY] = checksums
        with replace_atomically(json_path) as temporary_path:
            type(self._state).save_to_json(self._state, str(temporary_path))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the `TrainerState` gets the original method."""
        return partial, (type(self._state).save_to_json, self._state)


class CheckpointState:
    """One callback's files in each checkpoint of a `Trainer`.

    The state's optional entry "shared" is for large data that rarely change. It has a file of its own, which is a
    hard link to the previous checkpoint's while its content is the same. Each checkpoint is thus self-contained.

    Args:
        name: The stem of the file names.
        format_name: The state's format in `formats.versions`.
    """

    def __init__(self, name: str, format_name: str) -> None:
        self._name = self._file_stem = name
        self._format_name = format_name
        self._shared_path: Path | None = None  # the last shared file that was written or verified

    def attach(
        self, args: TrainingArguments, state: TrainerState, model: nn.Module, get_state: Callable[[], dict[str, Any]]
    ) -> dict[str, Any] | None:
        """Adds `get_state()` to this run's checkpoints. Call it in `on_train_begin`, before any weight is modified.

        Args:
            get_state: Returns tensors and plain values. It is called on the saving rank only.

        Returns:
            The state in the checkpoint that the run resumes from, or None if it does not resume.

        Raises:
            FileNotFoundError: That checkpoint lacks a file of the state.
            ValueError: A file is corrupt, or does not belong to the checkpoint's `trainer_state.json` and weights.
        """
        call = find_training_call()
        hook = vars(state).setdefault("save_to_json", _SaveHook(state))
        self._file_stem = f"{self._name}{len(hook.writers) + 1}" if self._name in hook.writers else self._name
        # Only the first callback can verify the weights, because it may then modify them.
        verified_model = None if hook.writers or is_sharded(call.trainer) else model
        self._shared_path = None
        saved = call.checkpoint_directory and self._read_state(call.checkpoint_directory, state, verified_model)
        if not args.save_only_model:
            hook.writers[self._file_stem] = partial(self._write_state, get_state, verified_model)
        return saved or None

    def detach(self, state: TrainerState) -> None:
        """Stops adding the state to checkpoints. Call it in `on_train_end`."""
        if (hook := vars(state).get("save_to_json")) is not None:
            hook.writers.pop(self._file_stem, None)
            if not hook.writers:
                del state.save_to_json

    def _get_shared_path(self, directory: Path, checksum: str) -> Path:
        return directory / f"{self._file_stem}-{checksum}.pt"

    def _write_state(self, get_state: Callable[[], dict[str, Any]], model: nn.Module | None, directory: Path) -> str:
        """Returns the checksum of the state, which covers the checksum of its shared entry."""
        content = create_header(self._format_name) | get_state()
        if "shared" in content:
            shared = content.pop("shared")
            content["shared_checksum"] = compute_checksum(shared)
            self._write_shared_file(shared, self._get_shared_path(directory, content["shared_checksum"]))
        if model is not None:
            content["weight_record"] = create_weight_record(model)
        with replace_atomically(directory / f"{self._file_stem}.pt") as temporary_path:
            torch.save(content, temporary_path)
        return compute_checksum(content)

    def _write_shared_file(self, shared: Any, path: Path) -> None:
        with replace_atomically(path) as temporary_path:
            if self._shared_path is not None and self._shared_path.name == path.name:
                with suppress(OSError):  # the file was deleted, or the file system cannot link it
                    os.link(self._shared_path, temporary_path)
            if not temporary_path.exists():
                torch.save(shared, temporary_path)
        self._shared_path = path
        for other_path in path.parent.glob(f"{self._file_stem}-{'[0-9a-f]' * 32}.pt"):
            if other_path != path:  # from an earlier run's checkpoint of the same step
                other_path.unlink()

    def _read_state(self, directory: Path, state: TrainerState, model: nn.Module | None) -> dict[str, Any]:
        path = directory / f"{self._file_stem}.pt"
        content = _load_file(path)
        saved = read_versioned_state(content, self._format_name)
        expected_checksum = state.stateful_callbacks.get(_CHECKSUMS_KEY, {}).get(self._file_stem)
        if expected_checksum is not None or not saved.pop("predates_checksums", False):
            _verify_checksum(path, content, expected_checksum)
        weight_record = saved.pop("weight_record", None)
        if model is not None and weight_record and (names := find_mismatched_weights(weight_record, model)):
            raise ValueError(
                f"Cannot resume from checkpoint {directory}: {path.name} was saved with other values of "
                f"{format_names(names)}. Build the same base model and adapters as in that run. If a save into this "
                "directory was interrupted, resume from an earlier checkpoint."
            )
        if (shared_checksum := saved.pop("shared_checksum", None)) is not None:
            shared_path = self._get_shared_path(directory, shared_checksum)
            saved["shared"] = _load_file(shared_path)
            _verify_checksum(shared_path, saved["shared"], shared_checksum)
            self._shared_path = shared_path
        return saved


def _load_file(path: Path) -> Any:
    if not path.exists():
        raise FileNotFoundError(
            f"Cannot resume with protection, because {path} does not exist. The checkpoint was saved without this "
            "callback or with save_only_model=True, or was copied in part."
        )
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise ValueError(f"Cannot read {path}: {error!r}. Resume from an earlier checkpoint.") from error


def _verify_checksum(path: Path, content: Any, expected_checksum: str | None) -> None:
    if compute_checksum(content) != expected_checksum:
        raise ValueError(
            f"Cannot resume from checkpoint {path.parent}: {path.name} does not have the checksum that was saved for "
            "it, so it is corrupt or belongs to another run. Resume from an earlier checkpoint."
        )
