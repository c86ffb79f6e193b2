"""Iterative hard thresholding on Iris: does a five-weight classifier end up with structured sparsity?

python -m experiments.iris
"""

from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split
from torch import nn

from avalanche_sparsegpm.core.thresholding.budget import HardThreshold
from avalanche_sparsegpm.study.report.tables import render_text

from .record import RESULTS, save_table

FLOWER, VERSICOLOR = (6.4, 3.2, 4.5, 1.5), 1
BUDGETS = {
    "Plain: 5 nonzeros": HardThreshold(nonzeros=5),
    "Structured: 2 input columns": HardThreshold(nonzeros=6, structure="columns", biases=False),
}


class RunResult(NamedTuple):
    accuracy: float
    flower_class: int
    zero_columns: int
    model: nn.Linear


def train_classifier(budget: HardThreshold, seed: int, step_count: int = 1500) -> RunResult:
    """Runs full-batch gradient descent with lr=1 on 80% of the 149 samples other than `FLOWER`."""
    features, labels = load_iris(return_X_y=True)
    is_included = ~np.isclose(features, FLOWER).all(1)
    train_x, test_x, train_y, test_y = train_test_split(
        features[is_included], labels[is_included], test_size=0.2, random_state=seed
    )

    def standardise_features(x: np.ndarray) -> torch.Tensor:
        return torch.tensor((x - train_x.mean(0)) / train_x.std(0), dtype=torch.float32)

    torch.manual_seed(seed)
    model = nn.Linear(4, 3)
    optimizer, (pool,) = torch.optim.SGD(model.parameters(), lr=1.0), budget.create_selectors(model)
    x, y = standardise_features(train_x), torch.tensor(train_y)
    for _ in range(step_count):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        pool.apply_threshold()
    accuracy = 100 * float(np.mean(model(standardise_features(test_x)).argmax(1).numpy() == test_y))
    flower_class = int(model(standardise_features(np.array(FLOWER))).argmax())
    return RunResult(accuracy, flower_class, int(budget.report(model)["weight"]["zero_columns"]), model)


def draw_connections(results: dict[str, RunResult]) -> Figure:
    figure, iris = Figure(figsize=(9, 3), layout="constrained"), load_iris()
    inputs = [name.removesuffix(" (cm)") for name in iris.feature_names] + ["bias"]
    for axes, (title, result) in zip(figure.subplots(1, len(results)), results.items(), strict=True):
        weights = torch.column_stack([result.model.weight, result.model.bias]).detach().numpy()
        for row, column in zip(*weights.nonzero(), strict=True):
            colour = "#1f5fa4" if weights[row, column] > 0 else "#d95f02"
            axes.plot(
                [0, 1],
                [column, row + 1],
                color=colour,
                lw=0.5 + 3 * abs(weights[row, column] / abs(weights).max()),
            )
        for side, names, first in ((0, inputs, 0), (1, iris.target_names, 1)):
            axes.scatter([side] * len(names), range(first, first + len(names)), s=90, c="white", ec="black", zorder=3)
            for index, name in enumerate(names, start=first):
                axes.text(1.14 * side - 0.07, index, name, ha=("right", "left")[side], va="center")
        axes.set(title=f"{title} ({result.accuracy:.1f}%)", xlim=(-0.7, 1.6), ylim=(4.4, -0.4))
        axes.set_axis_off()
    figure.supxlabel("Surviving connections for seed 0: blue is positive, orange negative", fontsize=9)
    return figure


@click.command(help=__doc__)
@click.option("--seeds", default=40)
@click.option("--out", type=Path, default=RESULTS)
@click.option("--picture", type=Path, default=RESULTS.parents[1] / "docs" / "figures" / "iris.png")
def main(seeds: int, out: Path, picture: Path) -> None:
    torch.set_num_threads(1)
    runs = {title: [train_classifier(budget, seed) for seed in range(seeds)] for title, budget in BUDGETS.items()}
    rows = [
        {
            "Form": title,
            "n": str(seeds),
            "Median accuracy": f"{np.median([result.accuracy for result in results]):.2f}",
            "10th percentile": f"{np.percentile([result.accuracy for result in results], 10):.2f}",
            "Held-out flower is versicolor": str(sum(result.flower_class == VERSICOLOR for result in results)),
            "Runs with 0 / 1 / 2+ zero columns": " / ".join(
                str(sum(min(result.zero_columns, 2) == count for result in results)) for count in range(3)
            ),
        }
        for title, results in runs.items()
    ]
    save_table(out / "iris.json", rows)
    draw_connections({title: results[0] for title, results in runs.items()}).savefig(picture, dpi=110)
    click.echo(render_text(rows))


if __name__ == "__main__":
    main()
