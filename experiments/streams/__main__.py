"""Scores methods on randomly drawn streams. Scores that are already in the output directory are kept.

python -m experiments.streams --data-root DATA --seeds dense:0:36 --seeds wide:0:24 naive frozen joint retention

A method is naive, frozen, joint, retention, or retention with other constants, as in "damping=0,decay_start=8".
"distillation=0" leaves the penalty and the head alone.
Seeds from 1000 on use validation data, and are the only ones that constants may be chosen on. To score another
release, install it and name the method after it, as in "release-0.2.0".
"""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import torch

import avalanche_sparsegpm as sg

from .data import load_splits
from .generator import FIRST_VALIDATION_SEED, draw_problem
from .methods import BASELINES, Trial
from .scores import SCORE_DIRECTORY, load_scores


def create_plugin(method: str) -> Any:
    plugin = sg.RetentionPlugin()
    if "=" in method:
        constants = {name: float(value) for name, value in (item.split("=") for item in method.split(","))}
        plugin.distillation.strength = constants.pop("distillation", 1.0)
        hyperparameters = replace(plugin.distillation.hyperparameters, **constants)
        plugin.distillation.hyperparameters = plugin.memory.rule.hyperparameters = hyperparameters
    return plugin


@click.command(help=__doc__)
@click.argument("methods", nargs=-1, required=True)
@click.option("--data-root", required=True, type=Path, help="Has MNIST/ and cifar100/.")
@click.option("--seeds", "seed_ranges", required=True, multiple=True, metavar="SUITE:START:STOP")
@click.option("--out", "output_directory", type=Path, default=SCORE_DIRECTORY)
def main(methods: tuple[str, ...], data_root: Path, seed_ranges: tuple[str, ...], output_directory: Path) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    output_directory.mkdir(parents=True, exist_ok=True)
    ranges = [seed_range.split(":") for seed_range in seed_ranges]
    draws = [(suite, seed) for suite, *bounds in ranges for seed in range(*map(int, bounds))]
    for method in methods:
        for suite, seed in draws:
            if (suite, seed) in load_scores(method, output_directory):
                continue
            problem = draw_problem(suite, seed)
            trial = Trial(problem, *load_splits(problem.dataset, data_root, validation=seed >= FIRST_VALIDATION_SEED))
            score = BASELINES[method](trial) if method in BASELINES else trial.score_plugins([create_plugin(method)])
            with (output_directory / f"{method}.jsonl").open("a", encoding="utf-8") as file:
                file.write(json.dumps({"suite": suite, "seed": seed, "score": round(score, 2)}) + "\n")


if __name__ == "__main__":
    main()
