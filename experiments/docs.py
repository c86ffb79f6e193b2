"""Rewrites every table and figure in README.md and docs/ from the files in experiments/results.

python -m experiments.docs

A table is delimited by `<!-- table: NAME OPTIONS -->` and `<!-- end -->`. NAME is a study, a script's
result file, or a key of `_TABLE_BUILDERS`.
"""

import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from avalanche_sparsegpm.study.config import load_study
from avalanche_sparsegpm.study.report.columns import Cells, build_cells
from avalanche_sparsegpm.study.report.figures import draw_figures
from avalanche_sparsegpm.study.report.tables import render_markdown
from avalanche_sparsegpm.study.results.rows import Row, read_rows
from avalanche_sparsegpm.study.tuning.axes import build_axes, is_number
from avalanche_sparsegpm.study.tuning.search import is_at_boundary

from .record import RESULTS, load_table
from .retention import TABLES

ROOT = Path(__file__).parent.parent
STUDIES = ROOT / "experiments" / "studies"
_TABLE_PATTERN = re.compile(r"(<!-- table: ([^>]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_OPTIONAL_COLUMNS = {"stored": "Stored (MB)", "inference": "MACs (k)", "time": "Train (s)"}
_HEADLINE_TITLES = {
    "Naive": "No protection",
    "GPM": "GPM",
    "GPM+K+HD": "GPM+K+HD",
    "Retention": "RetentionPlugin()",
    "Kronecker": "The Kronecker rule",
    "Replay": "Replay of 256 samples a task",
    "Joint": "All tasks at once",
}
_FIGURES = {
    "subspaces.png": ("subspaces", "subspaces"),
    "overlap.png": ("overlap", "overlap"),
    "swiss-roll-boundaries.png": ("swiss-roll", "decision_boundaries"),
    "swiss-roll-matrices.png": ("swiss-roll", "accuracy_matrices"),
    "swiss-roll-curves.png": ("swiss-roll", "accuracy_curves"),
    "ablation-curves.png": ("permuted-mnist-ablation", "accuracy_curves"),
    "rules-curves.png": ("permuted-mnist-50", "accuracy_curves"),
}


def list_pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_trials(name: str, row: Row) -> list[Row]:
    """Returns the tuning trials for `row` of the shipped study `name`."""
    study, directory = load_study(str(STUDIES / f"{name}.yaml"), {}), RESULTS / name / "tuning"
    method = next(method for method in study.rows if method.title == row.label)
    if not method.tune or not directory.exists():
        return []
    run, tuned_keys = study.create_run(method, 0), {axis.name for axis in build_axes(study, method)}
    fixed = {key: value for key, value in run.settings.items() if key not in tuned_keys} | {"method": run.method}
    return [trial for trial in read_rows(directory) if all(trial.setup.get(k, v) == v for k, v in fixed.items())]


def _format_tuned_settings(study: str, row: Row) -> str:
    """Formats the tuned settings. A dagger marks a value at the boundary of the searched range."""
    trials, tuned_settings = read_trials(study, row), []
    for key, value in row.runs[0].run.settings.items():
        values = {trial.setup[key] for trial in trials if is_number(trial.setup.get(key))}
        if len(values) > 1:
            tuned_settings.append(f"{key} {value:g}{'†' * is_at_boundary(value, values)}")
    return ", ".join(tuned_settings)


def build_study_table(study: str, options: list[str]) -> Cells:
    rows = read_rows(RESULTS / study)
    # The rows of most tables ran on different machines, so their timings are not comparable.
    hidden_columns = {
        "Latency (us)",
        *(title for key, title in _OPTIONAL_COLUMNS.items() if key not in options),
    }
    table = [{title: cell for title, cell in line.items() if title not in hidden_columns} for line in build_cells(rows)]
    tuned_settings = [_format_tuned_settings(study, row) for row in rows]
    return (
        [line | {"Tuned to": text} for line, text in zip(table, tuned_settings, strict=True)]
        if any(tuned_settings)
        else table
    )


def _compute_mean(values: list[float]) -> float:
    return sum(values) / len(values)


def build_reproduction_table() -> Cells:
    return [line for name in ("gpm", "ewc", "gem", "agem") for line in build_study_table(f"check-{name}", [])]


def build_dimension_table() -> Cells:
    table = []
    for row in read_rows(RESULTS / "subspaces"):
        line = {key: build_cells([row])[0][key] for key in ("Method", "ACC", "n")}
        for layer, subspace in row.finished[0].subspaces.items():
            means = [_compute_mean([r.subspaces[layer].dimension[t] for r in row.finished]) for t in subspace.dimension]
            line[f"Inputs of {layer} at {' / '.join(subspace.dimension)}"] = " / ".join(f"{m:.0f}" for m in means)
        table.append(line)
    return table


def build_divergence_table() -> Cells:
    return [
        {key: build_cells([row])[0][key] for key in ("Method", "ACC", "n")}
        | {site: f"{_compute_mean([r.overlap[site] for r in row.finished]):.3f}" for site in row.finished[0].overlap}
        for row in read_rows(RESULTS / "overlap")
    ]


def build_invariant_table() -> Cells:
    """Tabulates the maximum nonzero count and leak over all tasks, and each task's accuracy right after training."""
    table = []
    for row in read_rows(RESULTS / "permuted-mnist-iht"):
        (result,) = row.finished
        totals = [sum(counts) for counts in zip(*result.nonzeros.values(), strict=True)]
        table.append(
            {
                "Method": row.label,
                "Most nonzeros": f"{max(totals):,.0f}" if totals else "all",
                "Largest leak": f"{max(max(leaks) for leaks in result.leaks.values()):.0e}",
                "Each task when just learned": " ".join(f"{scores[-1]:.0f}" for scores in result.accuracy),
            }
        )
    return table


def build_headline_table() -> Cells:
    rows = {row.label: row for row in read_rows(RESULTS / "permuted-mnist-baselines")}
    table = []
    for label, title in _HEADLINE_TITLES.items():
        (cells,) = build_cells([rows[label]])
        table.append({"Method": title, "Accuracy (%)": cells["ACC"], "Stored (MB)": cells["Stored (MB)"]})
    return table


_TABLE_BUILDERS: dict[str, Callable[[], Cells]] = {
    "checks": build_reproduction_table,
    "dimensions": build_dimension_table,
    "divergences": build_divergence_table,
    "promises": build_invariant_table,
    "headline": build_headline_table,
} | TABLES


def _render_table(name: str, *options: str) -> str:
    if name in _TABLE_BUILDERS:
        return render_markdown(_TABLE_BUILDERS[name]())
    if (STUDIES / f"{name}.yaml").exists():
        return render_markdown(build_study_table(name, list(options)))
    content = load_table(RESULTS / f"{name}.json")
    return render_markdown(content["rows"]) + (f"\nHardware: {content['hardware']}.\n" if "hardware" in content else "")


def regenerate_tables(text: str) -> str:
    return _TABLE_PATTERN.sub(lambda match: f"{match[1]}\n{_render_table(*match[2].split())}\n{match[3]}", text)


def main() -> None:
    for page in list_pages():
        page.write_text(regenerate_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    for target, (study, figure) in _FIGURES.items():
        with tempfile.TemporaryDirectory() as directory:
            draw_figures(read_rows(RESULTS / study), Path(directory), ["png"])
            shutil.copyfile(Path(directory, f"{figure}.png"), ROOT / "docs" / "figures" / target)
    from .pretrained.chat import draw_chat_trade_off  # lazy imports: only these figures need transformers
    from .pretrained.language import draw_trade_off

    for name, target, draw in (
        ("language", "trade-off", draw_trade_off),
        ("chat", "chat-trade-off", draw_chat_trade_off),
    ):
        draw(load_table(RESULTS / f"pretrained-{name}.json")["tries"]).savefig(ROOT / "docs/figures" / f"{target}.png")


if __name__ == "__main__":
    main()
