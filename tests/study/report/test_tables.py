import csv
import shutil
import subprocess

import pytest

from avalanche_sparsegpm.study.config import load_study
from avalanche_sparsegpm.study.report.columns import BestCell, build_cells
from avalanche_sparsegpm.study.report.figures import draw_figures, plot_accuracy_curves
from avalanche_sparsegpm.study.report.tables import render_csv, render_latex, render_markdown, render_text
from avalanche_sparsegpm.study.results.result import Record, Result
from avalanche_sparsegpm.study.results.rows import Row
from avalanche_sparsegpm.study.spec.table import Published, Table

from ..commands import STUDY_HEADER, TINY_MODEL, invoke_cli, read_table, run_study_file

SPECIAL_LABELS = ("=a_b & c|d", "1e3", "_$\\x$ [α]", "[1] 50% #2 ~^{", "*<b>é</b>")


def make_row(label, *last_scores, method="gpm", diverged=0):
    """Makes one run per score, which is the final accuracy on the first of two tasks."""
    study = load_study("swiss-roll", {"experiences": 2, "methods": method})
    runs = []
    for seed, score in enumerate(last_scores):
        matrix = [[score, 80]] if method == "joint" else [[90], [score, 80]]
        record = Record(accuracy=matrix, train_seconds=2, stored_bytes=3_000_000, macs=4000, latency_us=5)
        runs.append(Result.from_record(study.create_run(study.rows[0], seed), record, status="finished"))
    runs += [Result.from_record(study.create_run(study.rows[0], 9), Record(), status="diverged")] * diverged
    return Row(label, Published(acc=36.56), runs)


def test_cells_show_mean_std_count_and_published_value():
    (line,) = build_cells([make_row("gpm", 60, 64)])
    formatted = [line[title] for title in ("ACC", "BWT", "n", "Published ACC", "Stored (MB)")]
    assert formatted == ["71.00 ± 1.41", "-28.00 ± 2.83", "2", "36.56", "3.0"]


def test_confidence_interval_and_paired_t_test_match_closed_form():
    # ACC is 50, 60, 70 against 49, 58, 67. With two degrees of freedom, p = 1 - t / sqrt(2 + t²), and t² = 12.
    rows = [make_row("a", 20, 40, 60), make_row("b", 18, 36, 54), make_row("one seed", 10)]
    best, second, single = build_cells(rows, Table(columns="ci, p"))
    assert best == {"Method": "a", "ACC 95% CI": "[35.16, 84.84]", "p vs a": ""}
    assert second["p vs a"] == f"{1 - (12 / 14) ** 0.5:.3f}"
    assert (single["ACC 95% CI"], single["p vs a"]) == ("", "")
    assert build_cells(rows, Table(columns="p", compare_to="b"))[0]["p vs b"] == "0.074"


def test_best_marker_excludes_joint_and_diverged_rows():
    rows = [
        make_row("low", 50),
        make_row("high", 70),
        make_row("ceiling", 99, method="joint"),
        make_row("lucky", 89, diverged=1),
    ]
    formatted = build_cells(rows, Table(columns="acc, forgetting"))
    marked = [
        (line["Method"], title) for line in formatted for title, cell in line.items() if isinstance(cell, BestCell)
    ]
    assert marked == [("high", "ACC"), ("high", "Forgetting")]
    assert "**75.00**" in render_markdown(formatted)
    assert r"\textbf{\boldmath 75.00}" in render_latex(formatted)


def test_tables_escape_special_characters_in_labels():
    rows = [make_row(label, 60) for label in SPECIAL_LABELS]
    formatted = build_cells(rows)
    assert "1e3" in render_text(formatted)
    assert r"| =a\_b \& c\|d " in render_markdown(formatted)
    assert r"=a\_b \& c\textbar{}d & 70.00 & $-$30.00" in render_latex(formatted)
    assert r"\_\${\textbackslash}x\$ {[}\ensuremath{\alpha}{]}" in render_latex(formatted)
    assert [line[0] for line in csv.reader(render_csv(rows, Table()).splitlines())][1:3] == ["'=a_b & c|d", "1e3"]


@pytest.mark.slow
def test_figures_render_labels_literally(tmp_path):
    rows = [make_row(label, 60) for label in SPECIAL_LABELS]
    assert tuple(text.get_text() for text in plot_accuracy_curves(rows).legends[0].get_texts()) == SPECIAL_LABELS
    draw_figures(rows, tmp_path, ["png"])
    assert (tmp_path / "accuracy_curves.png").exists()


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs LaTeX")
def test_latex_table_compiles(tmp_path):
    alphabets = (
        "".join(map(chr, range(start, start + 128))) for start in (32, 160, 288, 0x380, 0x2010, 0x2090, 0x2190, 0x2210)
    )
    labels = (*SPECIAL_LABELS, "ж 日本 🙂", *alphabets)
    formatted = build_cells(
        [make_row(label, 60, 50 + i) for i, label in enumerate(labels)], Table(columns="acc, bwt, ci, p")
    )
    document = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}" + render_latex(formatted) + r"\end{document}"
    )
    (tmp_path / "paper.tex").write_text(document, encoding="utf-8")
    process = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, process.stdout.decode(errors="replace")


def test_report_uses_stored_columns_and_labels_unless_overridden(tmp_path):
    methods = "methods: [{method: naive, label: 0.10}, {method: naive, label: off}]"
    run_study_file(tmp_path, f"{STUDY_HEADER}{TINY_MODEL}columns: la, n\n{methods}")
    invoke_cli("report", tmp_path / "out")
    assert list(read_table(tmp_path / "out")[0]) == ["method", "la", "la_std", "n", "status"]
    assert [line["method"] for line in read_table(tmp_path / "out")] == ["0.10", "off"]
    assert "FWT is measured only by" in invoke_cli("report", tmp_path / "out", "--columns", "aia,fwt")
    assert "Did you mean 'aia'" in invoke_cli("report", tmp_path / "out", "--columns", "aja", status=1)
