"""Generates tables and figures from a directory of results."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...atomic_write import write_text_atomically
from ..results.rows import Row, read_layout, read_rows
from ..spec.field_types import parse_model
from ..spec.table import Table
from .columns import Cells, build_cells
from .figures import draw_figures
from .tables import render_csv, render_latex, render_markdown


def write_report(directory: Path, overrides: Mapping[str, Any] | None = None) -> tuple[list[Row], Cells]:
    """Writes the tables and figures. `overrides` take precedence over the stored table settings."""
    rows = read_rows(directory)
    table = parse_model(Table, {**read_layout(directory).table.model_dump(), **(overrides or {})})
    cells = build_cells(rows, table)
    write_text_atomically(directory / "table.md", render_markdown(cells))
    write_text_atomically(directory / "table.tex", render_latex(cells))
    write_text_atomically(directory / "table.csv", render_csv(rows, table))
    draw_figures(rows, directory / "figures")
    return rows, cells
