"""Saves a checkpoint after each task, and resumes a run from it."""

import io
import shutil
import zipfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch
from avalanche.checkpointing import maybe_load_checkpoint
from avalanche.logging import TensorboardLogger

from ...atomic_write import write_text_atomically
from ...plugins.checkpoint import save_checkpoint
from ...plugins.strategy import Strategy
from .factories import build_model
from .job import Job
from .recorder import get_recorder
from .tensorboard_writer import EventLogger
from .training import create_strategy


def save_job_checkpoint(strategy: Strategy, job: Job, finished_task_count: int) -> None:
    """Omits the `EventLogger`, which would keep writing to the old path if the output directory moved."""
    loggers = strategy.evaluator.loggers
    strategy.evaluator.loggers = [logger for logger in loggers if not isinstance(logger, EventLogger)]
    try:
        save_checkpoint(strategy, job.checkpoint_path)
    finally:
        strategy.evaluator.loggers = loggers
    write_text_atomically(job.unfinished_directory / "progress", str(finished_task_count))


def _is_corrupt(path: Path) -> bool:
    """Verifies the zip file's CRCs, which torch writes but does not check on loading."""
    content = io.BytesIO(path.read_bytes())
    try:
        with zipfile.ZipFile(content) as archive:
            return archive.testzip() is not None
    except Exception:  # corrupt headers raise many exception types
        return True


def _load_checkpoint(strategy: Strategy, job: Job) -> None:
    # Version-1 checkpoints contain a `TensorboardLogger`, whose `__setstate__` opens a file at its original path.
    with patch.object(TensorboardLogger, "__setstate__"), redirect_stdout(io.StringIO()):
        try:
            maybe_load_checkpoint(strategy, job.checkpoint_path, map_location=job.device)
        except Exception as error:
            raise ValueError(f"{job.checkpoint_path} cannot be loaded ({error}). Delete it to start again.") from error
    loggers = strategy.evaluator.loggers
    strategy.evaluator.loggers = [logger for logger in loggers if vars(logger) or type(logger) is not TensorboardLogger]
    strategy.device = torch.device(job.device)


def resume_strategy(strategy: Strategy, job: Job) -> Strategy:
    """Returns the strategy restored from the job's checkpoint, or an untrained one if no checkpoint is usable."""
    if job.checkpoint_path.exists() and _is_corrupt(job.checkpoint_path):
        message = f"{job.checkpoint_path.relative_to(job.output_directory)} was corrupt, so the run restarted."
        get_recorder(strategy).record.notices.append(message)
    elif job.checkpoint_path.exists():
        _load_checkpoint(strategy, job)
        record = get_recorder(strategy).record
        if record.has_inputs_of(job.run) and record.has_evaluations_of(job.run):
            return strategy
        strategy = create_strategy(job.run, build_model(job.run), job.device)
    shutil.rmtree(job.events_directory, ignore_errors=True)  # events of an earlier attempt
    get_recorder(strategy).record.inputs = job.run.inputs_checksum
    return strategy
