"""Renders the comparison table as text, Markdown, CSV and LaTeX. Labels are escaped for each format."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import click
import pandas as pd
from tabulate import tabulate

from ..results.rows import Row
from ..spec.table import Table
from .columns import BestCell, Cells, compute_column_values, find_reference_row, format_label, format_status
from .latex_text import escape_latex


def _format_body(table: Cells, escape: Callable[[str], str], emphasise: Callable[[str], str]) -> list[list[str]]:
    return [[emphasise(escape(c)) if isinstance(c, BestCell) else escape(c) for c in line.values()] for line in table]


def _render_table(table: Cells, style: str, escape: Callable[[str], str], emphasise: Callable[[str], str]) -> str:
    align = ["left", *["right"] * (len(table[0]) - 1)]
    headers = list(map(escape, table[0]))
    return tabulate(_format_body(table, escape, emphasise), headers, style, disable_numparse=True, colalign=align)


def render_text(table: Cells) -> str:
    return _render_table(table, "simple", str, lambda cell: click.style(cell, bold=True))


def render_markdown(table: Cells) -> str:
    def escape_cell(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", cell)

    return _render_table(table, "pipe", escape_cell, lambda cell: f"**{cell}**") + "\n"


def render_latex(table: Cells) -> str:
    with_minus_signs = [
        {title: cell if title == "Method" else type(cell)(cell.replace("-", "−")) for title, cell in line.items()}
        for line in table
    ]
    body = _format_body(with_minus_signs, escape_latex, lambda cell: rf"\textbf{{\boldmath {cell}}}")
    styler = pd.DataFrame(body, columns=list(map(escape_latex, table[0]))).style.hide()
    return "% \\usepackage{booktabs}\n" + styler.to_latex(column_format="l" + "r" * (len(table[0]) - 1), hrules=True)


def render_csv(rows: Sequence[Row], table: Table) -> str:
    reference = find_reference_row(rows, table) if "p" in table.columns else None
    records = []
    for row in rows:
        # Prefix a quote, so that a spreadsheet does not evaluate the label as a formula.
        record: dict[str, Any] = {"method": re.sub(r"^(?=[=+\-@])", "'", format_label(row))}
        for column in table.columns:
            for name, value in compute_column_values(column, row, reference).items():
                record[name] = value if value is None or name == "p" else round(value, 4)
        records.append(record | {"status": format_status(row)})
    return pd.DataFrame(records).to_csv(index=False, lineterminator="\n")
