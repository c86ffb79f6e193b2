"""The files of one run in the output directory."""

from pathlib import Path
from typing import NamedTuple

from ..results.result import Result, read_result, write_result
from ..spec.run import Run, compute_short_hash


class Job(NamedTuple):
    """A run, with its output directory and execution settings.

    Attributes:
        threads: The thread count, or None for the worker's default.
        jobs: The number of concurrent runs on the machine.
    """

    run: Run
    output_directory: Path
    device: str = "cpu"
    threads: int | None = None
    jobs: int = 1

    @property
    def result_path(self) -> Path:
        return self.output_directory / "runs" / f"{self.run.name}.json"

    @property
    def events_directory(self) -> Path:
        return self.output_directory / "tensorboard" / self.run.group / f"seed{self.run.seed}"

    @property
    def unfinished_directory(self) -> Path:
        return self.output_directory / "unfinished" / self.run.name

    @property
    def checkpoint_path(self) -> Path:
        return self.unfinished_directory / "checkpoint.pt"

    @property
    def lock_path(self) -> Path:
        """The lock file. It is never deleted, because another process may be waiting for it."""
        return self.unfinished_directory / "lock"

    def read_progress(self) -> int:
        """Returns the number of finished experiences, for the progress bar only."""
        try:
            return int((self.unfinished_directory / "progress").read_text())
        except (OSError, ValueError):
            return 0

    def read_stored_result(self) -> Result | None:
        return read_result(self.result_path) if self.result_path.exists() else None

    def find_reusable_result(self) -> Result | None:
        """Returns the stored result if executing the run again would reproduce it."""
        result = self.read_stored_result()
        if result is None or result.status == "failed" or not result.has_inputs_of(self.run):
            return None
        return result if result.status == "diverged" or result.has_evaluations_of(self.run) else None

    def archive_stale_result(self) -> None:
        """Moves a result with other input checksums to outdated/. Only seed 0's inputs affect the run name."""
        result = self.read_stored_result()
        if result is not None and not result.has_inputs_of(self.run):
            self._archive_result(self.result_path)

    def archive_stale_group(self) -> None:
        """If an external input has changed, moves the results of all seeds, also those that this study omits."""
        result = self.read_stored_result()
        if result is not None and not result.has_external_inputs_of(self.run):
            for path in list(self.result_path.parent.glob(f"{self.run.group}_seed*.json")):
                self._archive_result(path)

    def _archive_result(self, path: Path) -> None:
        (self.output_directory / "outdated").mkdir(exist_ok=True)
        path.replace(self.output_directory / "outdated" / f"{path.stem}_{compute_short_hash(path.read_text())}.json")

    def store_result(self, result: Result) -> None:
        """Writes the result first, and then deletes the checkpoint."""
        previous = self.read_stored_result()
        # A failed rerun for additional evaluations must not overwrite a finished result.
        keep_previous = previous is not None and previous.status == "finished" and result.status != "finished"
        if not keep_previous and previous != result:
            write_result(self.result_path, result)
        if result.status != "failed":  # a failed run keeps its checkpoint to resume from
            for path in set(self.unfinished_directory.glob("*")) - {self.lock_path}:
                path.unlink(missing_ok=True)
