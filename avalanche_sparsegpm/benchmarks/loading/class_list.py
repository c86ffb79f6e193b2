"""Parses a user's table of class, label and task."""

import csv
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

_COLUMN_ALIASES = {
    "class": ("class", "wnid", "folder"),
    "label": ("label", "superclass"),
    "task": ("task", "experience"),
}


class ClassList(NamedTuple):
    """For each class: its directory name, and its label and task numbered from 0."""

    names: tuple[str, ...]
    labels: tuple[int, ...]
    tasks: tuple[int, ...]


def normalize_name(name: str) -> str:
    """Normalizes case, whitespace and Unicode form, which differ between input methods and file systems."""
    words = unicodedata.normalize("NFKC", name).casefold().split()
    return "".join(filter(str.isprintable, " ".join(words)))


def _read_table(path: Path) -> list[tuple[int, list[str]]]:
    """Returns line numbers and (class, label, task) cells. The delimiter is inferred from the header row."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    for header_index, line in enumerate(lines):
        for delimiter in ",\t;|":
            header = [
                cell.strip().casefold() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            ]
            columns = [next((header.index(n) for n in names if n in header), -1) for names in _COLUMN_ALIASES.values()]
            if min(columns) < 0:
                continue
            if repeated := [header[column] for column in columns if header.count(header[column]) > 1]:
                raise ValueError(f"{path}, line {header_index + 1}: there are two '{repeated[0]}' columns. Remove one.")
            reader = csv.reader(lines[header_index + 1 :], delimiter=delimiter, skipinitialspace=True)
            rows = [(header_index + 1 + reader.line_num, [" ".join(cell.split()) for cell in row]) for row in reader]
            return [(n, [row[c] if c < len(row) else "" for c in columns]) for n, row in rows if any(row)]
    raise ValueError(f"{path} needs a header row with the columns class, label and task.")


def _parse_cell(cell: str) -> float | str:
    """Parses a label or task cell as a number if possible, and otherwise as a normalized name."""
    text = normalize_name(cell).removesuffix(".")
    return float(text.replace(",", ".")) if re.fullmatch(r"[-+]?\d+([.,]\d+)?(e[-+]?\d+)?", text) else text


def _encode_as_indices(cells: list[str]) -> tuple[int, ...]:
    """Maps cells to indices from 0: numbers in ascending order, names in order of first appearance."""
    keys = list(map(_parse_cell, cells))
    order = list(dict.fromkeys(keys))
    if isinstance(keys[0], float):
        order.sort()
    return tuple(map(order.index, keys))


def read_class_list(path: Path) -> ClassList:
    rows = _read_table(path)
    if not rows:
        raise ValueError(f"{path} lists no classes.")
    first_lines: dict[str, int] = {}
    for line, cells in rows:
        if "" in cells:
            raise ValueError(f"{path}, line {line}: the {list(_COLUMN_ALIASES)[cells.index('')]} is missing.")
        if (first_line := first_lines.setdefault(normalize_name(cells[0]), line)) != line:
            raise ValueError(f"{path}, line {line}: the class '{cells[0]}' is already on line {first_line}.")
    names, labels, tasks = (list(column) for column in zip(*(cells for _, cells in rows), strict=True))
    for column_name, column in (("label", labels), ("task", tasks)):
        non_numeric_cells = [
            (line, cell) for (line, _), cell in zip(rows, column, strict=True) if isinstance(_parse_cell(cell), str)
        ]
        if 0 < len(non_numeric_cells) < len(column):
            line, cell = non_numeric_cells[0]
            raise ValueError(f"{path}, line {line}: the {column_name} '{cell}' is not a number like the others.")
    # Sorted, so that the order of the rows does not affect the order of the samples.
    entries = sorted(
        zip(_encode_as_indices(tasks), _encode_as_indices(labels), map(normalize_name, names), names, strict=True)
    )
    ordered_tasks, ordered_labels, _, ordered_names = zip(*entries, strict=True)
    return ClassList(ordered_names, ordered_labels, ordered_tasks)
