"""Writes TensorBoard files synchronously. TensorBoard's writer thread hangs after Ctrl-C or a failed write."""

import os
import time
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from avalanche.logging import BaseLogger
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from ...atomic_write import add_filename_to_errors
from ..results.metrics import Matrix, compute_backward_transfer, compute_final_accuracy
from ..spec.run import Run


class EventLogger(BaseLogger):
    """Logs numbers as scalars and tensors as histograms, to a new file in `directory`."""

    ignores_gradients = True

    def __init__(self, directory: Path) -> None:
        super().__init__()
        directory.mkdir(parents=True, exist_ok=True)
        self._path = directory / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        self._append_events([Event(wall_time=time.time(), file_version="brain.Event:2")])

    def _append_events(self, events: list[Event]) -> None:
        with add_filename_to_errors(self._path), self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())

    def _write_summaries(self, summaries: list[tuple[Any, int]]) -> None:
        if summaries:
            self._append_events(
                [Event(wall_time=time.time(), step=step, summary=content) for content, step in summaries]
            )

    def log_metrics(self, metric_values: list[Any]) -> None:
        summaries = []
        for metric in metric_values:
            values = metric.value if isinstance(metric.value, Mapping) else {"": metric.value}
            for key, value in values.items():
                tag = f"{metric.name}/{key}" if key != "" else metric.name
                if isinstance(value, Real) or (isinstance(value, Tensor) and value.dim() == 0):
                    summaries.append((summary.scalar(tag, float(value)), metric.x_plot))
                elif isinstance(value, Tensor) and value.isfinite().any():
                    finite = value[value.isfinite()].detach().cpu().double().numpy()
                    summaries.append((summary.histogram(tag, finite, bins=64), metric.x_plot))
        self._write_summaries(summaries)

    def log_outcome(self, run: Run, matrix: Matrix) -> None:
        """Logs the run's settings for the HParams dashboard, and its final ACC and BWT."""
        settings = {"method": run.method, "seed": run.seed} | run.images | run.options | run.settings
        hyperparameters = {
            k: v if isinstance(v, int | float | str) else str(v) for k, v in settings.items() if v is not None
        }
        # Omit the experiment summary: TensorBoard would show only its columns, not those of all runs.
        _, start, end = summary.hparams(hyperparameters, {})
        scores = {"Final/ACC": compute_final_accuracy(matrix), "Final/BWT": compute_backward_transfer(matrix)}
        scalars = [summary.scalar(tag, score) for tag, score in scores.items() if score is not None]
        self._write_summaries([(content, 0) for content in (start, end, *scalars)])
