"""Groups a directory's results into table rows. rows.json stores their labels and order."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from ..methods.registry import PARTS
from ..spec.table import Published, Table
from .result import Result, read_json, read_results, write_json

_FORMAT = "sparsegpm rows"
_NESTED_FIELDS = ("benchmark_options", "model_options", "images", "settings", "options")
_BENCHMARK_FIELDS = {"benchmark", "benchmark_options", "experiences", "validation"}
_PROBLEM_FIELDS = _BENCHMARK_FIELDS | {"images", "model", "model_options"}  # a timm model sets `images`


class Caption(BaseModel):
    group: str
    label: str
    published: Published | None = None
    has_own_model: bool = False


class Layout(BaseModel):
    """The contents of rows.json. The latest study's rows come last.

    Attributes:
        revisions: The revision of each part when the latest study ran, where it was above 1.
    """

    rows: list[Caption]
    table: Table = Field(default_factory=Table)
    revisions: dict[str, int] = Field(default_factory=dict)


def read_layout(directory: Path) -> Layout:
    path = directory / "rows.json"
    return read_json(path, _FORMAT, Layout) if path.exists() else Layout(rows=[])


def record_layout(directory: Path, layout: Layout) -> None:
    groups = {caption.group for caption in layout.rows}
    earlier = [caption for caption in read_layout(directory).rows if caption.group not in groups]
    revisions = {name: part.revision for name, part in PARTS.items() if part.revision > 1}
    merged = Layout(rows=[*earlier, *layout.rows], table=layout.table, revisions=revisions)
    write_json(directory / "rows.json", _FORMAT, merged, indent=1)


@dataclass(frozen=True)
class Row:
    """The runs that differ only in their seed.

    Attributes:
        outdated: A later study used different data, weights or code, or a later revision of the method.
        has_own_model: The method sets `model` or `model_options` itself.
    """

    label: str
    published: Published | None
    runs: list[Result]
    outdated: bool = False
    has_own_model: bool = False

    @property
    def finished(self) -> list[Result]:
        return [result for result in self.runs if result.status == "finished"]

    @property
    def setup(self) -> dict[str, Any]:
        """The full configuration of the runs, as a flat mapping."""
        description = self.runs[0].run.model_dump(mode="json", exclude={"seed"})
        flat = {key: value for key, value in description.items() if key not in (*_NESTED_FIELDS, "own_dropout")}
        for section in _NESTED_FIELDS:
            for key, value in description[section].items():
                flat[key if flat.get(key, value) == value else f"{section}.{key}"] = value
        return flat

    @property
    def problem(self) -> dict[str, Any]:
        """The benchmark and model configuration."""
        return self.runs[0].run.model_dump(include=_PROBLEM_FIELDS)

    def is_comparable_to(self, other: "Row") -> bool:
        """Requires the same benchmark, and the same model unless one of the methods sets its own."""
        fields = _BENCHMARK_FIELDS if self.has_own_model or other.has_own_model else _PROBLEM_FIELDS
        return self.runs[0].run.model_dump(include=fields) == other.runs[0].run.model_dump(include=fields)


def _is_superseding(later: Row, earlier: Row) -> bool:
    new, old = later.runs[0], earlier.runs[0]
    if later.problem != earlier.problem:
        return False
    ignored = {"fingerprint": "", "revision": 0}
    if new.run.get_description() | ignored == old.run.get_description() | ignored:
        return new.run.fingerprint != old.run.fingerprint or new.run.revision > old.run.revision
    comparable = new.inputs is not None and old.inputs is not None
    return comparable and new.run.shared_fingerprint != old.run.shared_fingerprint


def _format_label_suffix(row: Row, setup: dict[str, Any], others: Sequence[tuple[Row, dict[str, Any]]]) -> str:
    """Lists the settings that differ from rows with the same label, or with another benchmark or model.

    A method's own model is always listed, and adds nothing to the labels of the rows that have the study's model.
    """
    run = row.runs[0].run
    shared = {"benchmark", "experiences", "model", *run.model_options, *run.images}
    differing = {"model"} if row.has_own_model else set()
    for other, other_setup in others:
        if other.has_own_model and not row.has_own_model and row.is_comparable_to(other):
            continue
        compared = setup if other.label == row.label else shared & setup.keys()
        differing |= {key for key in compared if other_setup.get(key) != setup[key]}
    differing = differing - {"fingerprint"} or differing
    return f" ({', '.join(f'{key}={setup[key]}' for key in setup if key in differing)})" if differing else ""


def read_rows(directory: Path) -> list[Row]:
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in sorted(read_results(directory), key=lambda result: (result.group, result.run.seed)):
        groups[result.group].append(result)
    if not groups:
        raise FileNotFoundError(f"There are no results in {directory / 'runs'}. Pass the --out directory of a run.")
    layout = read_layout(directory)
    captions = [caption for caption in layout.rows if caption.group in groups]
    labelled = {caption.group for caption in captions}
    captions += [Caption(group=name, label=runs[0].run.method) for name, runs in groups.items() if name not in labelled]
    rows = [
        Row(caption.label, caption.published, groups[caption.group], has_own_model=caption.has_own_model)
        for caption in captions
    ]

    setups = [(row, row.setup) for row in rows]
    ordered_rows = [row for row, caption in zip(rows, captions, strict=True) if caption.group in labelled]
    labelled_rows = []
    for index, (row, setup) in enumerate(setups):
        run = row.runs[0].run
        is_revised = any(layout.revisions.get(part, 1) > run.revision for part in run.parts)
        outdated = is_revised or any(_is_superseding(later, row) for later in ordered_rows[index + 1 :])
        labelled_rows.append(
            replace(row, label=row.label + _format_label_suffix(row, setup, setups), outdated=outdated)
        )
    return labelled_rows
