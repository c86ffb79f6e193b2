"""One run of a study: the configuration that determines its result, and the name that it is stored under."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from .field_types import StrictModel


def compute_short_hash(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:10]


class InputChecksums(StrictModel):
    """Checksums of a run's inputs.

    Attributes:
        code: The checksum of the user's source files, for each function or class that the run references.
        attributes: The checksum of the non-weight attributes of user-defined modules and method parts.
    """

    data: str
    weights: str
    code: dict[str, str]
    attributes: str

    @property
    def checksum(self) -> str:
        return compute_short_hash(self.model_dump())


class Setup(StrictModel):
    """The run configuration that a result file stores.

    Attributes:
        options: The arguments of the user-defined method parts.
        images: Image size, normalization and augmentation, where they override the benchmark's defaults.
        fingerprint: Derived from the `InputChecksums` of seed 0, so that all seeds of a method share it.
        revision: The revision of the method's built-in algorithms, as in `Part`.
    """

    benchmark: str
    benchmark_options: dict[str, Any]
    experiences: int | None
    validation: float
    scored_on: Literal["test", "valid"]
    model: str
    model_options: dict[str, Any]
    method: str
    own_dropout: bool
    settings: dict[str, Any]
    options: dict[str, Any] = Field(default_factory=dict)
    images: dict[str, Any] = Field(default_factory=dict)
    seed: int
    fingerprint: str = ""
    revision: int = 1

    @property
    def parts(self) -> list[str]:
        return self.method.split("+")

    @property
    def shared_fingerprint(self) -> str:
        """The fingerprint prefix that all methods share. It excludes the user-defined method parts."""
        return self.fingerprint.partition("-")[0]

    def get_description(self) -> dict[str, Any]:
        """Returns every `Setup` field except `seed`, as JSON values. Omitting revision 1 keeps stored run names."""
        omitted = {"seed", "revision"} if self.revision == 1 else {"seed"}
        return self.model_dump(mode="json", include=set(Setup.model_fields) - omitted)


class Run(Setup):
    """A `Setup` with input paths and evaluation flags. Neither affects ACC or BWT.

    Attributes:
        whole_matrix: Evaluate every earlier task after each task, not only what ACC and BWT need.
        stated: The names of the settings that were set explicitly for this method.
        stored_group: The group name under which an earlier release stored these runs in the output directory.
        model_values: The checksum of the model's values, if its factory reads a file or an environment variable.
        has_external_inputs: In the dry run, other user code read a file or an environment variable.
    """

    whole_matrix: bool
    forward_transfer: bool
    data_root: Path | None
    folder: Path
    stated: tuple[str, ...] = ()
    inputs: InputChecksums | None = None
    stored_group: str | None = None
    model_values: str | None = None
    has_external_inputs: bool = False

    @property
    def inputs_checksum(self) -> str | None:
        return None if self.inputs is None else self.inputs.checksum

    @property
    def setup(self) -> Setup:
        return Setup(**self.get_description(), seed=self.seed)

    @property
    def group(self) -> str:
        readable = "-".join(re.sub(r"[^\w-]", "", part.rpartition(":")[2]) for part in self.parts)
        return self.stored_group or f"{readable[:80]}_{compute_short_hash(self.get_description())}"

    @property
    def name(self) -> str:
        return f"{self.group}_seed{self.seed}"
