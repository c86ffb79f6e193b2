"""The program that torchrun starts on each rank of the DDP test."""

import sys
from pathlib import Path

import torch
from avalanche.distributed import DistributedHelper

from avalanche_sparsegpm import (
    GPMPlugin,
    Hard,
    HeterogeneousDropoutPlugin,
    Kronecker,
    KWinnersPlugin,
    RetentionPlugin,
    Ridge,
    Scaled,
)

from ..helpers import STOCK_PLUGINS, build_strategy, flatten_weights, make_random_tasks, measure_drift_and_loss_ratios
from ..zoo import ZOO

CASES = {
    "hard": (Hard(1), "none"),
    "scaled": (Scaled(0.9, 1), "replay"),
    "ridge": (Ridge(1), "none"),
    "kronecker": (Kronecker(10), "none"),
    "retention": (None, "none"),
}

if __name__ == "__main__":
    DistributedHelper.init_distributed(0, backend="gloo", use_cuda=False)
    results = {}
    for name, (rule, stock_plugin) in CASES.items():
        model = DistributedHelper.wrap_model(ZOO["norms"][0]())
        torch.manual_seed(DistributedHelper.rank)
        plugins = [
            RetentionPlugin() if rule is None else GPMPlugin(rule=rule),
            KWinnersPlugin(k=2),
            HeterogeneousDropoutPlugin(alpha=0.3),
        ]
        strategy = build_strategy(
            model, [*plugins, *STOCK_PLUGINS[stock_plugin]()], torch.optim.Adam(model.parameters(), 0.01)
        )
        drift, _ = measure_drift_and_loss_ratios(strategy, make_random_tasks())
        shared = {"states": plugins[0].memory.states, "counts": plugins[2].counts, "weights": flatten_weights(model)}
        if rule is None:
            shared["sums"] = plugins[0].head.state_dict()["sums"]
            shared["mixture"] = plugins[0].distillation.state_dict()["mixture"]
        results[name] = {"shared": shared, "drift": drift}
    torch.save(results, Path(sys.argv[1], f"{DistributedHelper.rank}.pt"))
    torch.distributed.destroy_process_group()
