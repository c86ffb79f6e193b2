import pytest
import torch
from torch import nn

from avalanche_sparsegpm import (
    GPMPlugin,
    HeterogeneousDropoutPlugin,
    IHTPlugin,
    Kronecker,
    KWinnersPlugin,
    Ridge,
    Scaled,
)

from ..helpers import build_mlp, flatten_weights, make_random_tasks, train_on_tasks
from ..zoo import Tokens

NAN = float("nan")


@pytest.mark.parametrize(
    ("constructor", "message"),
    [
        *(
            (lambda t=t: GPMPlugin(threshold=t), r"threshold .* \(0, 1\]")
            for t in (0, 1.01, NAN, "0.9", True, [0.5, 2])
        ),
        (GPMPlugin, "exactly one of threshold= and rule="),
        (lambda: GPMPlugin(0.9, rule=Ridge(1)), "exactly one"),
        (lambda: GPMPlugin(0.9, samples=0), "samples"),
        *((lambda k=k: KWinnersPlugin(k=k), "k must be an integer") for k in (0, -1, 0.5)),
        (lambda: KWinnersPlugin(fraction=1.5), "fraction"),
        (lambda: KWinnersPlugin(k=2, fraction=0.5), "exactly one"),
        *((lambda a=a: HeterogeneousDropoutPlugin(alpha=a), "alpha") for a in (-0.1, NAN, float("inf"))),
        (lambda: Scaled(0.9, -1), "alpha"),
        (lambda: Ridge(-1), "strength"),
        (lambda: Kronecker(1, probe="gausian"), "Did you mean 'gaussian'"),
        (lambda: IHTPlugin(nonzeros=0), "nonzeros"),
        (lambda: IHTPlugin(sparsity=1), "sparsity"),
        (lambda: IHTPlugin(sparsity=0.5, structure="row"), "Did you mean 'rows'"),
    ],
)
def test_constructors_reject_invalid_arguments(constructor, message):
    with pytest.raises(ValueError, match=message):
        constructor()


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (KWinnersPlugin(k=33), "k=33 exceeds the 32 units at '1'"),
        (KWinnersPlugin(k=2, at="4"), "output, which is never gated"),
        (KWinnersPlugin(k=2, at="11"), "Unknown module in at=: '11'. Did you mean '1'"),
        (HeterogeneousDropoutPlugin(alpha=1, at="x*"), "Unknown activation"),
        (GPMPlugin(threshold=[0.9, 0.9]), r"2 thresholds for 3 layers \(0, 2, 4\)"),
        (GPMPlugin(threshold={"0": 0.9}), "Layer '2' has no threshold"),
        (GPMPlugin(threshold=0.9, free="0.wieght"), "Did you mean '0.weight'"),
        (IHTPlugin(nonzeros=10**6), "exceeds the number of weights"),
        (IHTPlugin(nonzeros=2, structure="columns"), "below the minimum of 3"),
        (IHTPlugin(nonzeros=110, structure="rows"), "leaves 11 nonzeros"),
        (IHTPlugin(sparsity=0.999), "leaves 0 nonzeros for '0'"),
    ],
)
def test_settings_incompatible_with_model_raise_before_training(plugin, message):
    model = build_mlp()
    with pytest.raises(ValueError, match=message):
        train_on_tasks(model, [plugin], make_random_tasks())
    assert torch.equal(flatten_weights(model), flatten_weights(build_mlp()))


@pytest.mark.parametrize(
    "model",
    [nn.Linear(24, 3), nn.Sequential(nn.Linear(24, 8), nn.Linear(8, 3), nn.Sigmoid())],
    ids=["one_layer", "activation_only_on_the_logits"],
)
def test_rejects_model_without_gate_site(model):
    with pytest.raises(ValueError, match="no hidden activation"):
        train_on_tasks(model, [HeterogeneousDropoutPlugin(alpha=1)], make_random_tasks())
    with pytest.raises(ValueError, match="no hidden activation"):
        KWinnersPlugin(k=1).attach(model)


def test_forward_keeps_raising_after_failed_gate_placement():
    model = KWinnersPlugin(k=1000).attach(Tokens())
    for _ in range(2):
        with pytest.raises(ValueError, match="k=1000"):
            model(torch.zeros(2, 2, dtype=torch.long))
