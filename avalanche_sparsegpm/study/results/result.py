"""The result of one run, and its JSON file."""

import json
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, model_validator

from ...atomic_write import write_text_atomically
from ...formats import versions
from ..external_inputs import are_inputs_unchanged
from ..spec.field_types import parse_model
from ..spec.run import Run, Setup
from .metrics import compute_backward_transfer, compute_final_accuracy, is_fully_evaluated

Content = TypeVar("Content", bound=BaseModel)
ByLayer = dict[str, list[float]]
_FORMAT = "sparsegpm run"


class Subspace(BaseModel):
    """A layer's input subspace: cumulative variance of the leading eigenvectors, and dimension per threshold."""

    captured_variance: list[float]
    dimension: dict[str, int]


class Boundary(BaseModel):
    """The predicted class on a square grid, as base64 of packed bits, and some points as (x, y, class)."""

    extent: float
    grid: str
    points: list[tuple[float, float, int]]


class Record(BaseModel):
    """The measurements of a run.

    Attributes:
        inputs: The checksum of this seed's `InputChecksums`. None in version-1 files.
        external_inputs: The checksum of each file and environment variable that user code read. None in the files
            of releases that did not record them, or `model_values`.
        model_values: As in `Run`.
        accuracy: `accuracy[t][i]` is the accuracy on task i after training task t, or None if not evaluated.
        before_training: For forward transfer, the accuracy on each task but the first, just before its training.
        untrained: The accuracy of the initial model on the same tasks.
    """

    inputs: str | None = None
    external_inputs: dict[str, str] | None = None
    model_values: str | None = None
    accuracy: list[list[float | None]] = Field(default_factory=list)
    before_training: list[float] = Field(default_factory=list)
    untrained: list[float] = Field(default_factory=list)
    steps: int = 0
    effective_batch_size: int = 0
    notices: list[str] = Field(default_factory=list)
    train_seconds: float = 0.0
    eval_seconds: float = 0.0
    ranks: ByLayer = Field(default_factory=dict)
    leaks: ByLayer = Field(default_factory=dict)
    nonzeros: ByLayer = Field(default_factory=dict)
    subspaces: dict[str, Subspace] = Field(default_factory=dict)
    overlap: dict[str, float] = Field(default_factory=dict)
    stored_bytes: int | None = None
    treatment: dict[str, str] = Field(default_factory=dict)
    macs: int | None = None
    latency_us: float | None = None
    boundary: Boundary | None = None

    def has_inputs_of(self, run: Run) -> bool:
        # A version-1 file is checked only after `apply_stored_names` has matched it to the run.
        return self.inputs in (None, run.inputs_checksum) and self.has_external_inputs_of(run)

    def has_external_inputs_of(self, run: Run) -> bool:
        if self.external_inputs is None:
            return not run.has_external_inputs
        return self.model_values == run.model_values and are_inputs_unchanged(self.external_inputs, run.folder)

    def has_evaluations_of(self, run: Run) -> bool:
        """Whether the tasks recorded so far have every evaluation that `run` requires."""
        lacks_curves = run.whole_matrix and not is_fully_evaluated(self.accuracy)
        lacks_transfer = run.forward_transfer and len(self.before_training) < len(self.accuracy) - 1
        return not lacks_curves and not lacks_transfer


class Result(Record):
    """A record, with the setup and the final status of its run."""

    group: str
    run: Setup
    status: Literal["finished", "diverged", "failed"]
    error: str | None = None
    traceback: str | None = None
    versions: dict[str, str] = Field(default_factory=dict)
    hardware: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def from_record(cls, run: Run, record: Record, **outcome: Any) -> Self:
        identity: dict[str, Any] = {"inputs": run.inputs_checksum, "model_values": run.model_values}
        identity |= {"group": run.group, "run": run.setup}
        return cls.model_validate(dict(record) | identity | outcome)

    @model_validator(mode="after")
    def _validate_completeness(self) -> Self:
        if self.status != "finished":
            return self
        costs = ["train_seconds", "stored_bytes", *(["macs", "latency_us"] if self.run.scored_on == "test" else [])]
        if missing := [name for name in costs if name not in self.model_fields_set]:
            raise ValueError(f"The result lacks {', '.join(missing)}.")
        task_count = self.run.experiences or len(self.accuracy)
        lengths = [len(scores) for scores in self.accuracy]
        if not lengths or lengths != ([task_count] if "joint" in self.run.parts else list(range(1, task_count + 1))):
            raise ValueError("The accuracy matrix is incomplete.")
        if not all(0 <= score <= 100 for scores in self.accuracy for score in scores if score is not None):
            raise ValueError("The accuracy matrix has a value outside the range 0 to 100.")
        compute_final_accuracy(self.accuracy)  # both raise if a required entry is None
        compute_backward_transfer(self.accuracy)
        if len(self.before_training) != len(self.untrained):
            raise ValueError("The forward transfer is incomplete: before_training and untrained differ in length.")
        return self


def read_json(path: Path, format_name: str, model_type: type[Content]) -> Content:
    """Reads `path` and migrates it to the current format version. Raises a ValueError that names `path`."""
    try:
        return parse_model(model_type, versions.read_versioned_state(json.loads(path.read_bytes()), format_name))
    except (ValueError, RecursionError) as error:
        problem = " ".join(str(error).split()).removesuffix(".")
        remedy = "" if "Upgrade" in problem else " Restore it, or delete it and run the study again."
        raise ValueError(f"{path} cannot be read: {problem}.{remedy}") from None


def write_json(path: Path, format_name: str, content: BaseModel, indent: int | None = None) -> None:
    write_text_atomically(
        path, json.dumps(versions.create_header(format_name) | content.model_dump(), indent=indent) + "\n"
    )


def read_result(path: Path) -> Result:
    return read_json(path, _FORMAT, Result)


def write_result(path: Path, result: Result) -> None:
    write_json(path, _FORMAT, result)


def read_results(directory: Path) -> list[Result]:
    return [read_result(path) for path in sorted((directory / "runs").glob("[!.]*.json"))]
