"""Loads a study from a benchmark name or a YAML file, and applies command-line overrides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .spec import limits
from .spec.field_types import normalize_keys, parse_model
from .spec.method import Method, normalize_method_entries
from .spec.settings import Settings
from .spec.study import Study
from .spec.yaml_io import read_yaml


def _read_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = read_yaml(file.read(limits.MAX_FILE_BYTES + 1))
    if not isinstance(data, dict):
        raise ValueError("A study is a list of 'key: value' lines, starting with 'benchmark:'.")
    data = normalize_keys(data, Study.model_fields)
    return data | {"folder": (path.parent / str(data.get("folder") or ".")).resolve()}


def _select_rows(study: Study, methods: Any) -> list[Method]:
    """Returns the rows requested in `methods`. A method that the study file defines keeps its settings."""
    rows = []
    for entry in normalize_method_entries(methods) or [methods]:
        requested = parse_model(Method, entry)
        file_rows = [row for row in study.rows if row.parts == requested.parts]
        rows += file_rows if file_rows and requested.model_fields_set == {"method"} else [requested]
    return rows


def load_study(target: str, overrides: Mapping[str, Any]) -> Study:
    """Loads a benchmark name or YAML file. `overrides` also take precedence over per-method settings."""
    path, overrides = Path(target), normalize_keys(overrides, Study.model_fields)
    if path.suffix.lower() not in (".yaml", ".yml") and not path.is_file():
        return parse_model(Study, {"benchmark": target} | overrides)
    try:
        data = _read_file(path)
        study = parse_model(Study, data)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    rows = _select_rows(study, overrides.pop("methods")) if "methods" in overrides else study.rows
    # Setting one of two mutually exclusive settings, such as k and fraction, also clears the other.
    overrides |= parse_model(
        Settings, {key: overrides[key] for key in overrides.keys() & Settings.model_fields}
    ).get_explicit_settings()
    replaced = set(overrides) | ({"first_epochs"} if "epochs" in overrides else set())  # --epochs bounds every task
    entries = [
        row.model_dump(exclude_unset=True, exclude=replaced - {"model", "model_options"} if row.model else replaced)
        for row in rows
    ]
    data = {key: value for key, value in data.items() if key not in replaced}
    return parse_model(Study, data | overrides | {"methods": entries})
