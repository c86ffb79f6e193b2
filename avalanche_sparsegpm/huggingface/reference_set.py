"""The reference sequences of one training run, and their cache on disk."""

import pickle
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import broadcast_object_list, gather_object  # type: ignore[import-untyped]
from tqdm.auto import tqdm
from xxhash import xxh3_128_hexdigest

from ..atomic_write import replace_atomically
from ..cache_directory import get_cache_directory
from ..core.distillation.sparse_teacher import ReferenceSequence
from .conversations import CHUNK_SIZE, Messages, TextWriter

_CACHE_VERSION = 1  # increment when sampling or the teacher's format changes
_MIN_TRAINING_CHUNK_COUNT = 2
_MAX_TRAINING_TOKEN_COUNT = 16_384  # 224 bytes each


class ReferenceSet(NamedTuple):
    """The arguments of `TokenDistillation`, and the teacher's greedy reply for each held-out sequence."""

    training: list[ReferenceSequence]
    held_out: list[ReferenceSequence]
    additional: list[ReferenceSequence]
    held_out_replies: list[str]

    def to_state(self) -> dict[str, Any]:
        splits = {name: [tuple(sequence) for sequence in getattr(self, name)] for name in self._fields[:3]}
        return splits | {"held_out_replies": self.held_out_replies}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "ReferenceSet":
        training, held_out, additional = ([ReferenceSequence(*row) for row in state[name]] for name in cls._fields[:3])
        return cls(training, held_out, additional, state["held_out_replies"])


def build_reference_set(
    writer: TextWriter,
    draw_count: int,
    references: Sequence[str | Messages],
    *,
    is_main_process: bool,
    show_progress: bool,
) -> ReferenceSet:
    """Writes or loads enough sequences for `draw_count` draws, up to a fixed size. Every rank gets those of rank 0.

    Chunks are cached separately, so a longer run reuses those of a shorter one. `references` are never cached.
    """
    max_chunk_count = _MAX_TRAINING_TOKEN_COUNT // (CHUNK_SIZE * max(writer.continuation_length, CHUNK_SIZE))
    chunk_count = (
        min(max(-(-draw_count // CHUNK_SIZE), _MIN_TRAINING_CHUNK_COUNT), max_chunk_count) if draw_count else 0
    )
    identity = [_CACHE_VERSION, gather_object([writer.model.compute_checksum()]), writer.get_settings()]
    directory = get_cache_directory() / "conversations" / xxh3_128_hexdigest(repr(identity).encode())

    def write_chunk(index: int) -> ReferenceSet:
        sequences = writer.write_chunk(seed=index)
        if index == 0:
            return ReferenceSet([], sequences, [], writer.write_greedy_replies(sequences))
        return ReferenceSet(sequences, [], [], [])

    def load_or_write_chunk(index: int) -> ReferenceSet:
        path, chunk = directory / f"{index}.pt", None
        if is_main_process:
            with suppress(OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError):  # missing or corrupt
                chunk = ReferenceSet.from_state(torch.load(path, weights_only=True))
        if (chunk := broadcast_object_list([chunk])[0]) is None:
            chunk = write_chunk(index)
            if is_main_process:
                _save_chunk(chunk, path)
        return chunk

    def convert_references(start: int) -> ReferenceSet:
        return ReferenceSet([], [], writer.convert_references(references[start : start + CHUNK_SIZE]), [])

    jobs: list[Callable[[], ReferenceSet]] = [
        *(partial(convert_references, start) for start in range(0, len(references), CHUNK_SIZE)),
        *(partial(load_or_write_chunk, index) for index in range(1 + chunk_count)),
    ]
    progress = tqdm(
        jobs, "Writing reference conversations", unit="batch", disable=not (show_progress and is_main_process)
    )
    chunks = [job() for job in progress]
    merged = ReferenceSet._make([item for items in field for item in items] for field in zip(*chunks, strict=True))
    return broadcast_object_list([merged])[0]


def _save_chunk(chunk: ReferenceSet, path: Path) -> None:
    try:
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            torch.save(chunk.to_state(), file)
    except OSError as error:
        warnings.warn(
            f"The reference conversations are not cached in {path.parent}: {error.strerror}. "
            "Set SPARSEGPM_CACHE to a writable directory.",
            stacklevel=1,
        )
