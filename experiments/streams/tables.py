"""The tables of docs/retention.md on the random streams."""

from statistics import fmean

from avalanche_sparsegpm.study.report.columns import Cells

from .generator import FIRST_VALIDATION_SEED
from .scores import load_scores

_METHOD_TITLES = {
    "naive": "No protection",
    "frozen": "Frozen backbone",
    "release-0.2.0": "RetentionPlugin(), release 0.2.0",
    "retention": "RetentionPlugin()",
    "joint": "Joint training",
}
_ABLATION_TITLES = {
    "retention": "RetentionPlugin()",
    "distillation_weight=0.5": "distillation_weight 0.5, not 2",
    "output_error_weight=0": "output_error_weight 0, not 2",
    "mismatch_scale=1e9": "mismatch_scale unbounded, not 0.02",
    "min_penalty_scale=1": "min_penalty_scale 1, not 0.02",
    "distillation=0": "Without distillation",
    "distillation=0,penalty_weight=1": "The same with penalty_weight 1, not 4",
    "distillation=0,feature_weight=0": "The same with feature_weight 0, not 0.075",
    "distillation=0,damping=0": "The same with damping 0, not 0.5",
    "distillation=0,decay_start=1e9": "The same with decay_start unbounded, not 4",
}


def build_summary_table() -> Cells:
    naive, frozen, joint = map(load_scores, ("naive", "frozen", "joint"))
    table = []
    for suite in ("dense", "wide"):
        draws = [draw for draw in load_scores("retention") if draw[0] == suite and draw[1] < FIRST_VALIDATION_SEED]
        for method, title in _METHOD_TITLES.items():
            scores = load_scores(method)
            gaps = [joint[draw] - scores[draw] for draw in draws]
            values = {
                "Mean score": fmean(scores[draw] for draw in draws),
                "Mean gap": fmean(gaps),
                "Worst gap": max(gaps),
                "Worst regret": max(max(naive[draw], frozen[draw]) - scores[draw] for draw in draws),
            }
            cells = {column: f"{value:.1f}" for column, value in values.items()}
            table.append({"Suite": f"{suite}, {len(draws)} streams", "Method": title} | cells)
    return table


def build_ablation_table() -> Cells:
    draws, table = list(load_scores("distillation=0")), []
    for method, title in _ABLATION_TITLES.items():
        scores = load_scores(method)
        cells = {f"{suite} {seed}": f"{scores[suite, seed]:.1f}" for suite, seed in draws}
        table.append({"Variant": title} | cells | {"Mean": f"{fmean(scores[draw] for draw in draws):.1f}"})
    return table
