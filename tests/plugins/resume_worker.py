"""Runs that tests checkpoint and resume in another process. Executing this module resumes them."""

import sys
from pathlib import Path

import torch
from avalanche.checkpointing import maybe_load_checkpoint
from avalanche.logging import TensorboardLogger
from avalanche.training.determinism.rng_manager import RNGManager
from avalanche.training.plugins import EvaluationPlugin

from avalanche_sparsegpm import GPMPlugin, HeterogeneousDropoutPlugin, IHTPlugin, Kronecker, KWinnersPlugin, Scaled
from avalanche_sparsegpm.benchmarks import swiss_roll

from ..helpers import STOCK_PLUGINS, build_mlp, build_strategy, compute_outputs, flatten_weights
from ..zoo import OPTIMIZERS

CASES = {
    "none": (lambda: [GPMPlugin(rule=Scaled(0.9, 1))], "nesterov_decay"),
    "ewc": (lambda: [GPMPlugin(threshold=0.9)], "adam"),
    "replay": (lambda: [GPMPlugin(threshold=0.9)], "sgd"),
    "gem": (lambda: [GPMPlugin(rule=Kronecker(10))], "adamw"),
    "agem": (lambda: [IHTPlugin(sparsity=0.3), GPMPlugin(threshold=0.9)], "rmsprop"),
    "lwf": (lambda: [GPMPlugin(threshold=0.9)], "sgd"),
}
POINTS = torch.linspace(-1, 1, 20).view(10, 2)


def make_strategy(name, directory):
    RNGManager.set_random_seeds(0)
    model, (make_plugins, optimizer) = build_mlp(input_size=2, output_size=2), CASES[name]
    plugins = [*make_plugins(), KWinnersPlugin(k=8), HeterogeneousDropoutPlugin(alpha=1), *STOCK_PLUGINS[name]()]
    evaluator = EvaluationPlugin(loggers=[TensorboardLogger(directory / "events")])
    return build_strategy(model, plugins, OPTIMIZERS[optimizer](model.parameters()), evaluator=evaluator)


def make_train_stream():
    return swiss_roll(4, train_size=12).train_stream


if __name__ == "__main__":
    directory, results = Path(sys.argv[1]), {}
    for name in CASES:
        strategy, completed_count = maybe_load_checkpoint(make_strategy(name, directory), directory / f"{name}.pt")
        strategy.train(make_train_stream()[completed_count:])
        results[name] = flatten_weights(strategy.model)
    inference_model = build_mlp(input_size=2, output_size=2, seed=5)
    inference_model.load_state_dict(torch.load(directory / "weights.pt"))
    results["inference"] = compute_outputs(KWinnersPlugin(k=8).attach(inference_model), POINTS)
    torch.save(results, directory / "results.pt")
