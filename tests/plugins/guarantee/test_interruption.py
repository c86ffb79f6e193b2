"""After an exception or KeyboardInterrupt at any point, the model is usable and all invariants hold on resuming."""

import random
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from avalanche.checkpointing import maybe_load_checkpoint
from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_sparsegpm import (
    GPMPlugin,
    Hard,
    HeterogeneousDropoutPlugin,
    IHTPlugin,
    Kronecker,
    KWinnersPlugin,
    RetentionPlugin,
    Ridge,
    Scaled,
    save_checkpoint,
)
from avalanche_sparsegpm.core.step_coordinator import StepCoordinator
from tests.helpers import (
    assert_hooks_removed,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_outputs,
    compute_relative_error,
    count_nonzero_weights,
    flatten_weights,
    make_random_tasks,
)

HOOKS = [name for name in dir(SupervisedPlugin) if name.startswith(("before_", "after_"))]
INTERNAL_FAULT_SITES = ["forward", "backward", "optimizer", "capture"]
RULES = {
    "hard": Hard(1),
    "scaled": Scaled(1, 100),
    "ridge": Ridge(1e3),
    "kronecker": Kronecker(1e7, probe="gaussian"),
    "retention": None,
}
BUDGET, K = 1900, 16


class FaultInjector:
    """Raises `error` once, when `remaining_calls` reaches 0."""

    def __init__(self, error):
        self.error, self.remaining_calls = error, 0

    def __call__(self, *_):
        self.remaining_calls -= 1
        if self.remaining_calls == 0:
            raise self.error


class FaultScenario:
    """Three tasks on a model with batch norm, with a fault injected at `fault_site`."""

    def __init__(self, fault_site, rule, sparse, rng):
        self.fault_site = fault_site
        self.injector = injector = FaultInjector(rng.choice([KeyboardInterrupt, MemoryError]))
        self.model = model = build_mlp().insert(1, nn.BatchNorm1d(32))
        self.tasks, self.gpm = make_random_tasks(), RetentionPlugin(1e5) if rule is None else GPMPlugin(rule=rule)
        self.stream = build_benchmark(self.tasks).train_stream
        plugins = [self.gpm, KWinnersPlugin(k=K), HeterogeneousDropoutPlugin(alpha=0.1)]
        plugins += [IHTPlugin(nonzeros=BUDGET, release_over=1)] * sparse
        if fault_site in HOOKS:
            # Sets ignores_gradients, so that the fast path is interrupted too.
            plugin_class = type(
                "GradientIgnoringPlugin",
                (SupervisedPlugin,),
                {"ignores_gradients": True, fault_site: staticmethod(injector)},
            )
            plugins.append(plugin_class())
        rng.shuffle(plugins)
        self.optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
        if fault_site == "optimizer":
            self.optimizer = InterruptibleSGD(model.parameters(), injector)
        elif fault_site in INTERNAL_FAULT_SITES:
            model[3].register_forward_hook(self.inject_layer_fault)
        eval_options = {"eval_every": 1} if "eval" in fault_site else {}
        self.strategy = build_strategy(model, plugins, self.optimizer, train_epochs=2, **eval_options)

    def inject_layer_fault(self, module, _, output):
        if self.fault_site == "backward" and output.requires_grad:
            output.register_hook(self.injector)
        elif self.fault_site == ("forward" if module.training else "capture"):
            self.injector()

    def compute_task_outputs(self, task):
        """Excludes the closed-form head, which is solved again after each task."""
        return compute_outputs(
            self.model[:5] if isinstance(self.gpm, RetentionPlugin) else self.model, self.tasks[task][0]
        )

    def compute_task_loss(self, task):
        return F.cross_entropy(compute_outputs(self.model, self.tasks[task][0]), self.tasks[task][1])


class InterruptibleSGD(torch.optim.Optimizer):
    """Can raise after updating only some of the parameters."""

    def __init__(self, parameters, injector):
        super().__init__(parameters, {"lr": 0.05})
        self.injector = injector

    @torch.no_grad()
    def step(self):
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            if index == 5:
                self.injector()
            if parameter.grad is not None:
                parameter -= 0.05 * parameter.grad


# Maximum relative drift of old outputs. Soft rules allow a small drift; unprotected training drifts far more.
DRIFT_TOLERANCES = {"hard": 1e-4, "scaled": 0.03, "ridge": 0.03, "kronecker": 0.05, "retention": 0.05}


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "thresholded"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("fault_site", [*HOOKS, *INTERNAL_FAULT_SITES])
def test_invariants_hold_after_exception_and_after_resuming(fault_site, rule, sparse):
    rng = random.Random(f"{fault_site} {rule} {sparse}")
    scenario = FaultScenario(fault_site, RULES[rule], sparse, rng)
    model, strategy = scenario.model, scenario.strategy
    strategy.train(scenario.stream[0])
    reference_outputs, running_mean = scenario.compute_task_outputs(0), model[1].running_mean.clone()

    def assert_invariants():
        assert torch.equal(model[1].running_mean, running_mean)
        assert compute_relative_error(scenario.compute_task_outputs(0), reference_outputs) < DRIFT_TOLERANCES[rule]
        assert model[:5](scenario.tasks[0][0]).count_nonzero(1).max() <= K
        assert not sparse or sum(map(count_nonzero_weights, (model[0], model[3], model[5]))) <= BUDGET

    is_called_once = fault_site.removeprefix("before_").removeprefix("after_") in (
        "training",
        "training_exp",
        "train_dataset_adaptation",
    )
    scenario.injector.remaining_calls = (
        1
        if is_called_once
        else rng.randint(1, 2 if "epoch" in fault_site or "eval" in fault_site or fault_site == "capture" else 4)
    )
    with pytest.raises(scenario.injector.error):
        strategy.train(scenario.stream[1])
    assert_hooks_removed(model, scenario.optimizer, strategy)
    assert_invariants()
    gradients = torch.autograd.grad(model(scenario.tasks[1][0]).square().sum(), list(model.parameters()))
    assert all(gradient.any() for gradient in gradients)

    strategy.train(scenario.stream[1])
    second_task_outputs, initial_loss = scenario.compute_task_outputs(1), scenario.compute_task_loss(2)
    strategy.train(scenario.stream[2])
    assert_invariants()
    assert compute_relative_error(scenario.compute_task_outputs(1), second_task_outputs) < DRIFT_TOLERANCES[rule]
    assert scenario.compute_task_loss(2) < initial_loss
    assert_hooks_removed(model, scenario.optimizer, strategy)


@pytest.mark.parametrize("rule", [Hard(1e-6), Scaled(1e-6, 0), Ridge(1e-9), Kronecker(1e-9)])
def test_drift_exceeds_tolerance_with_negligible_protection(rule):
    scenario = FaultScenario("forward", rule, False, random.Random(0))
    scenario.strategy.train(scenario.stream[0])
    reference_outputs = scenario.compute_task_outputs(0)
    scenario.strategy.train(scenario.stream[1:])
    assert compute_relative_error(scenario.compute_task_outputs(0), reference_outputs) > 3 * max(
        DRIFT_TOLERANCES.values()
    )


def test_user_edit_after_interruption_is_preserved():
    scenario = FaultScenario("after_update", Hard(1), False, random.Random(0))
    scenario.strategy.train(scenario.stream[0])
    scenario.injector.remaining_calls = 2
    with pytest.raises(scenario.injector.error):
        scenario.strategy.train(scenario.stream[1])
    scenario.model[5].bias.data += 1
    edited = scenario.compute_task_outputs(0)
    scenario.strategy.train(scenario.stream[1])
    assert compute_relative_error(scenario.compute_task_outputs(0), edited) < 1e-4


def test_checkpoint_after_interruption_matches_live_strategy(tmp_path):
    model, stream = build_mlp(), build_benchmark(make_random_tasks()).train_stream
    strategy = build_strategy(model, [GPMPlugin(rule=Kronecker(10)), IHTPlugin(sparsity=0.2), KWinnersPlugin(k=K)])
    strategy.train(stream[0])
    injector = FaultInjector(KeyboardInterrupt)
    injector.remaining_calls = 4
    with model[2].register_forward_hook(injector), pytest.raises(KeyboardInterrupt):
        strategy.train(stream[1])
    save_checkpoint(strategy, tmp_path / "run.pt")
    strategy.train(stream[1:])
    resumed, completed_count = maybe_load_checkpoint(build_strategy(build_mlp(), []), tmp_path / "run.pt")
    resumed.train(stream[completed_count:])
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(model))


def test_next_train_call_recovers_from_interrupted_cleanup():
    scenario = FaultScenario("optimizer", Hard(1), False, random.Random(0))
    scenario.strategy.train(scenario.stream[0])
    reference_outputs, scenario.injector.remaining_calls = scenario.compute_task_outputs(0), 2
    with (
        patch.object(StepCoordinator, "finalize_weights", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        scenario.strategy.train(scenario.stream[1])
    assert compute_relative_error(scenario.compute_task_outputs(0), reference_outputs) > 1e-3
    scenario.strategy.train(scenario.stream[1])
    assert compute_relative_error(scenario.compute_task_outputs(0), reference_outputs) < 1e-4
