"""The tables of docs/retention.md, which each draw on several studies."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence

from avalanche_sparsegpm.study.report.columns import Cells, build_cells
from avalanche_sparsegpm.study.results.metrics import compute_final_accuracy
from avalanche_sparsegpm.study.results.rows import Row, read_rows

from .record import RESULTS
from .streams.tables import build_ablation_table, build_summary_table

_SMALL_STUDIES = {
    "Swiss Roll": "retention-small-swiss-roll",
    "Split": "retention-small-split",
    "Pairs": "retention-small-pairs",
    "Rotated": "retention-small-rotated",
    "Permuted": "retention-small-permuted",
}
# The title, the study, and the study and row of the best tuned rule.
_LARGE_STUDIES = (
    ("Swiss Roll, 2-1024-1024-2", "retention-swiss-roll", ("swiss-roll", "GPM, tuned")),
    ("Split MNIST, 784-800-10", "retention-split-800", None),
    ("Permuted MNIST, 50 tasks", "retention-permuted-mnist-50", ("permuted-mnist-50", "Kronecker")),
    ("CIFAR-100 shift", "retention-cifar100-shift", ("cifar100-shift", "Kronecker")),
    ("SuperDog-40", "retention-superdog40", ("superdog40", "GPM, tuned")),
)
_PIXEL_STUDIES = {
    "Normalised": "retention-small-split",
    "Inverted, then normalised by the same constants": "retention-pixels-inverted",
    "The same at a fifth of the rate": "retention-pixels-inverted-slow",
    "From 0 to 1": "retention-pixels-unit",
    "Inverted, from 0 to 1": "retention-pixels-unit-inverted",
}


def load_ten_split_validation_scores() -> dict[float, float]:
    """By learning rate, Retention's validation accuracy in experiments/studies/validation/split-cifar100.yaml."""
    trials = read_rows(RESULTS / "split-cifar100" / "validation")
    return dict(sorted((row.setup["lr"], compute_final_accuracy(row.finished[0].accuracy)) for row in trials))


def build_ten_split_rate_table() -> Cells:
    scores = {f"{rate:g}": f"{score:.1f}" for rate, score in load_ten_split_validation_scores().items()}
    return [{"Learning rate": "Validation ACC"} | scores]


def _load_accuracies(study: str) -> dict[str, list[float]]:
    """By label, the final accuracy of each seed in order."""
    return {
        row.label: [
            compute_final_accuracy(result.accuracy) for result in sorted(row.finished, key=lambda r: r.run.seed)
        ]
        for row in read_rows(RESULTS / study)
    }


def _format_mean(scores: Sequence[float]) -> str:
    spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    return f"{statistics.fmean(scores):.1f}{spread}"


def _build_row(title: str, label: str, streams: Sequence[Sequence[float]]) -> dict[str, str]:
    mean = statistics.fmean(map(statistics.fmean, streams))
    return {title: label} | dict(zip(_SMALL_STUDIES, map(_format_mean, streams), strict=True)) | {"Mean": f"{mean:.1f}"}


def build_small_stream_table() -> Cells:
    studies = [_load_accuracies(study) for study in _SMALL_STUDIES.values()]
    rules = [next(found for label, found in scores.items() if "," in label) for scores in studies]
    return [
        _build_row("Method", "No protection", [scores["Naive"] for scores in studies]),
        _build_row("Method", "Best rule for the stream", rules),
        _build_row("Method", "RetentionPlugin()", [scores["Retention"] for scores in studies]),
    ]


def build_replay_table() -> Cells:
    """Each cell has the accuracy, and then the megabytes stored."""

    def format_cell(row: Row) -> str:
        accuracy = statistics.fmean(compute_final_accuracy(run.accuracy) for run in row.finished)
        return f"{accuracy:.1f} ({build_cells([row])[0]['Stored (MB)']} MB)"

    table: dict[str, dict[str, str]] = {}
    trial_counts: dict[str, list[int]] = {}
    for stream, study in _SMALL_STUDIES.items():
        rivals_directory = RESULTS / study.replace("retention-small", "rivals")
        ours = [row for row in read_rows(RESULTS / study) if row.label == "Retention"]
        stream_counts = Counter(trial.setup["method"] for trial in read_rows(rivals_directory / "tuning"))
        for row in [*ours, *read_rows(rivals_directory)]:
            table.setdefault(row.label, {"Method": row.label})[stream] = format_cell(row)
            trial_counts.setdefault(row.label, []).append(stream_counts[row.setup["method"]])
    return [
        table[label] | {"Tuning trials": f"{min(counts)} to {max(counts)}" if any(counts) else "0"}
        for label, counts in trial_counts.items()
    ]


def build_large_network_table() -> Cells:
    table = []
    for title, study, baseline in _LARGE_STUDIES:
        scores = _load_accuracies(study)["Retention"]
        best_rule = ""
        if baseline is not None:
            best_rule = f"{_format_mean(_load_accuracies(baseline[0])[baseline[1]])} ({baseline[1].split(',')[0]})"
        cells = {"RetentionPlugin()": _format_mean(scores), "Seeds": str(len(scores)), "Best tuned rule": best_rule}
        table.append({"Stream": title} | cells)
    return table


def build_pixel_table() -> Cells:
    return [
        {"Pixels": title, "RetentionPlugin()": _format_mean(_load_accuracies(study)["Retention"])}
        for title, study in _PIXEL_STUDIES.items()
    ]


def build_growing_head_table() -> Cells:
    fixed, growing = _load_accuracies("retention-head-fixed"), _load_accuracies("retention-head-growing")
    return [
        {"Rule": label, "Fixed head": _format_mean(fixed[label]), "IncrementalClassifier": _format_mean(growing[label])}
        for label in fixed
    ]


TABLES: dict[str, Callable[[], Cells]] = {
    "retention_small": build_small_stream_table,
    "retention_rivals": build_replay_table,
    "retention_large": build_large_network_table,
    "retention_pixels": build_pixel_table,
    "retention_heads": build_growing_head_table,
    "ten_split_rates": build_ten_split_rate_table,
    "random_streams": build_summary_table,
    "retention_ablation": build_ablation_table,
}
