import copy
import io
import random
import warnings

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.checkpointing import maybe_load_checkpoint
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import MTSimpleMLP
from avalanche.training import JointTraining, Naive
from avalanche.training.losses import MaskedCrossEntropy
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_sparsegpm import (
    ClosedFormHeadPlugin,
    GPMPlugin,
    HeterogeneousDropoutPlugin,
    IHTPlugin,
    Kronecker,
    KWinnersPlugin,
    ProjectionNotice,
    Retention,
    RetentionPlugin,
    Ridge,
    save_checkpoint,
)
from tests.helpers import (
    STOCK_PLUGINS,
    HookPlugin,
    assert_same_state,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_accuracy,
    compute_outputs,
    compute_relative_error,
    flatten_weights,
    get_layer_matrix,
)
from tests.scenarios import HELD_OUT, TASKS, TRAIN_OPTIONS, make_classifier, make_incremental_classifier, train_model


@pytest.mark.parametrize("factory", [make_classifier, make_incremental_classifier, lambda: make_classifier(bias=False)])
@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.Adam])
def test_separates_classes_from_different_tasks(factory, optimizer_class):
    model = factory()
    train_model(
        [RetentionPlugin()],
        model,
        optimizer=optimizer_class(model.parameters(), 0.1 if optimizer_class is torch.optim.SGD else 0.01),
    )
    assert compute_accuracy(model, *HELD_OUT) > 0.85


def test_kronecker_protects_features_while_fixed_head_has_unseen_classes():
    def compute_mean_importance(task):
        model, plugin = (
            train_model([], tasks=[task], train_epochs=30),
            GPMPlugin(rule=Kronecker(1, probe="softmax", temperature=1e-3)),
        )
        plugin.protect(model, task[0])
        return plugin.memory.summary()["2"]["mean_importance"]

    assert compute_mean_importance(HELD_OUT) < 1e-3 * compute_mean_importance(
        TASKS[0]
    )  # a saturated softmax has a Fisher matrix near 0


def test_naive_training_forgets_classes_from_earlier_tasks():
    assert compute_accuracy(train_model([]), *HELD_OUT) < 0.7


def test_model_state_dict_contains_solved_head():
    model, restored_model = train_model([RetentionPlugin()]), make_classifier(seed=1)
    restored_model.load_state_dict(model.state_dict())
    x, y = HELD_OUT
    assert float(nn.functional.cross_entropy(compute_outputs(restored_model, x), y)) < 0.5


@pytest.mark.parametrize("stock_plugin", ["ewc", "si", "lwf", "replay", "agem"])
def test_weights_are_independent_of_plugin_order(stock_plugin):
    def train_final_weights(order):
        random.seed(0)
        plugins = [
            *STOCK_PLUGINS[stock_plugin](),
            GPMPlugin(rule=Ridge(1)),
            ClosedFormHeadPlugin(),
            KWinnersPlugin(k=16),
        ]
        return flatten_weights(train_model(plugins[::order], train_epochs=1))

    assert torch.equal(train_final_weights(1), train_final_weights(-1))


def test_penalty_and_head_without_distillation_retain_classes():
    model = train_model([GPMPlugin(rule=Retention()), ClosedFormHeadPlugin(discriminant=True)])
    assert compute_accuracy(model, *HELD_OUT) > 0.85


def test_strategy_that_bypasses_the_loss_hooks_keeps_the_whole_penalty():
    class CustomEpoch(Naive):
        def training_epoch(self, **kwargs):
            for x, y, _ in self.dataloader:
                self.optimizer.zero_grad()
                nn.functional.cross_entropy(self.model(x), y).backward()
                self.optimizer.step()

    plugins = {strategy_class: RetentionPlugin() for strategy_class in (Naive, CustomEpoch)}
    for strategy_class, plugin in plugins.items():
        assert compute_accuracy(train_model([plugin], strategy_class=strategy_class), *HELD_OUT) > 0.85
    assert plugins[Naive].figures["model"]["penalty_scale"] < 0.2
    assert plugins[CustomEpoch].figures["model"]["penalty_scale"] == pytest.approx(1)


def test_training_on_stream_equals_training_per_experience():
    model = make_classifier()
    build_strategy(model, [RetentionPlugin()], **TRAIN_OPTIONS).train(build_benchmark(TASKS).train_stream)
    assert torch.equal(flatten_weights(model), flatten_weights(train_model([RetentionPlugin()])))


def test_supports_gate_plugins():
    model = train_model([HeterogeneousDropoutPlugin(0.5), RetentionPlugin(), KWinnersPlugin(k=24)])
    assert compute_accuracy(model, *HELD_OUT) > 0.8


def test_solves_head_under_joint_training():
    model, plugin = make_classifier(), RetentionPlugin()
    build_strategy(model, [plugin], strategy_class=JointTraining, **TRAIN_OPTIONS).train(
        build_benchmark(TASKS).train_stream
    )
    assert plugin.head.statistics.class_counts.tolist() == [48] * 6


def test_periodic_evaluation_uses_solved_head():
    model, benchmark = make_classifier(), build_benchmark(TASKS)
    evaluator = EvaluationPlugin(accuracy_metrics(stream=True), loggers=[])
    head_weights = []
    recorder = HookPlugin(before_eval_exp=lambda strategy: head_weights.append(get_layer_matrix(model[-1])))
    strategy = build_strategy(model, [recorder, RetentionPlugin()], evaluator=evaluator, eval_every=0, **TRAIN_OPTIONS)
    metrics = strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream])
    assert torch.equal(head_weights[-1], get_layer_matrix(model[-1]))
    assert metrics["Top1_Acc_Stream/eval_phase/test_stream/Task000"] > 0.9
    assert {
        "Head/ridge/4",
        "Head/trained_share/4",
        "GPM/mean_importance/0",
        "Distillation/realism/model",
    } <= metrics.keys()


@pytest.mark.parametrize("factory", [RetentionPlugin, ClosedFormHeadPlugin])
def test_state_dict_resumes_exactly(factory):
    def train_last_task(model, plugin):
        torch.manual_seed(5)
        return flatten_weights(train_model([plugin], model, TASKS[2:]))

    plugin, file = factory(), io.BytesIO()
    model = train_model([plugin], tasks=TASKS[:2])
    torch.save([model.state_dict(), plugin.state_dict()], file)
    other, loaded = make_classifier(seed=1), factory()
    file.seek(0)
    for target, state in zip((other, loaded), torch.load(file, weights_only=True), strict=True):
        target.load_state_dict(state)
    assert torch.equal(train_last_task(other, loaded), train_last_task(model, plugin))


def test_corrupt_state_is_rejected_atomically():
    plugin = RetentionPlugin()
    train_model([plugin], tasks=TASKS[:1])
    valid_state, state = plugin.state_dict(), plugin.state_dict()
    state["head"]["sums"]["moment"] *= 2
    del state["memory"]["states"]["0.weight"][0]["importance"]
    with pytest.raises(ValueError, match="corrupt"):
        plugin.load_state_dict(state)
    assert_same_state(plugin.state_dict(), valid_state)


@pytest.mark.slow
@pytest.mark.parametrize("online", [False, True])
def test_checkpoint_resumes_exactly(online, tmp_path):
    stream = build_benchmark(TASKS).train_stream
    experiences = list(split_online_stream(stream, 32, shuffle=False) if online else stream)
    split_index = 4 if online else 2
    strategy = build_strategy(make_classifier(), [RetentionPlugin()], **TRAIN_OPTIONS)
    strategy.train(experiences[:split_index], eval_streams=[])
    save_checkpoint(strategy, tmp_path / "saved")
    strategy.train(experiences[split_index:], eval_streams=[])
    resumed, _ = maybe_load_checkpoint(build_strategy(make_classifier(seed=1), [], **TRAIN_OPTIONS), tmp_path / "saved")
    resumed.train(experiences[split_index:], eval_streams=[])
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(strategy.model))
    assert resumed.plugins[0].head.experiences == 3
    assert compute_accuracy(resumed.model, *HELD_OUT) > 0.85


@pytest.mark.parametrize("hook", ["before_training_exp", "after_update", "after_training_epoch"])
def test_interrupted_experience_can_be_retrained(hook):
    pending_interrupts = []

    def raise_pending_interrupt(strategy):
        if pending_interrupts:
            pending_interrupts.clear()
            raise KeyboardInterrupt

    model, plugin = make_classifier(), RetentionPlugin()
    strategy = build_strategy(model, [plugin, HookPlugin(**{hook: raise_pending_interrupt})], **TRAIN_OPTIONS)
    first, second, third = build_benchmark(TASKS).train_stream
    strategy.train(first)
    solved = get_layer_matrix(model[-1])
    pending_interrupts.append(True)
    with pytest.raises(KeyboardInterrupt):
        strategy.train(second)
    if hook != "before_training_exp":
        assert torch.equal(get_layer_matrix(model[-1]), solved)
    strategy.train([second, third])
    assert plugin.head.experiences == plugin.memory.experiences == 3
    assert compute_accuracy(model, *HELD_OUT) > 0.85


@pytest.mark.parametrize(
    "factory",
    [
        lambda: [RetentionPlugin(update_every=64)],
        lambda: [ClosedFormHeadPlugin(update_every=64), GPMPlugin(0.5, update_every=64)],
    ],
)
def test_model_knows_all_classes_in_a_stream_without_task_boundaries(factory):
    model, plugins = make_classifier(), factory()
    strategy = build_strategy(model, plugins, **TRAIN_OPTIONS)
    for chunk in split_online_stream(build_benchmark(TASKS).train_stream, 32):
        chunk.origin_experience, chunk.is_first_subexp, chunk.is_last_subexp = None, False, False
        strategy.train(chunk, eval_streams=[])
    assert plugins[0].head.experiences == 4
    assert compute_accuracy(model, *HELD_OUT) > 0.7


def test_regression_model_is_distilled_without_head():
    class_targets = torch.randn(6, 3)
    tasks = [(x, class_targets[y]) for x, y in TASKS]
    options, plugin = {"tasks": tasks, "criterion": nn.MSELoss()}, RetentionPlugin()

    def measure_drift(plugins):
        model = train_model(plugins, build_mlp(), tasks[:1], criterion=nn.MSELoss(), train_epochs=20)
        before = compute_outputs(model, tasks[0][0])
        train_model(plugins, model, tasks[1:], criterion=nn.MSELoss(), train_epochs=20)
        return compute_relative_error(compute_outputs(model, tasks[0][0]), before)

    assert measure_drift([plugin]) < 0.5 * measure_drift([])
    assert plugin.head.layer is None
    untrained = build_mlp()
    with pytest.raises(ValueError, match="needs a classifier"):
        train_model([ClosedFormHeadPlugin()], untrained, **options)
    assert torch.equal(flatten_weights(untrained), flatten_weights(build_mlp()))


@pytest.mark.parametrize("integer_targets", [False, True])
def test_protected_non_classifier_gets_no_solved_head(integer_targets):
    model, (x, y), plugin = make_classifier(), TASKS[1], RetentionPlugin()
    plugin.protect(model, 100 * TASKS[0][0])  # large outputs resemble the logits of a confident classifier
    assert plugin.head.layer == "4"
    criterion = (lambda codes, labels: codes.square().mean()) if integer_targets else nn.MSELoss()
    optimizer = torch.optim.Adam(model.parameters())
    train_model([plugin], model, [(x, y if integer_targets else x[:, :6])], criterion=criterion, optimizer=optimizer)
    assert plugin.head.layer is None


def test_head_plugin_rejects_criterion_that_does_not_take_logits():
    with pytest.raises(ValueError, match="needs a classifier"):
        train_model([ClosedFormHeadPlugin()], criterion=lambda codes, labels: codes.square().mean())


def test_multi_head_model_is_protected_without_head():
    def measure_drift(plugins):
        torch.manual_seed(0)
        model = MTSimpleMLP(24, 32)
        model.features[2].p = 0
        strategy = build_strategy(model, plugins, train_mb_size=8)
        tasks = [(x, (x[:, task] > x[:, task].median()).long()) for task, (x, _) in enumerate(TASKS)]
        first, *others = build_benchmark(tasks, [0, 1, 2]).train_stream
        strategy.train(first)
        before = compute_outputs(model, TASKS[0][0]).diff()
        strategy.train(others)
        return compute_relative_error(compute_outputs(model, TASKS[0][0]).diff(), before)

    plugin = RetentionPlugin()
    assert measure_drift([plugin]) < 0.5 * measure_drift([])
    assert plugin.head.layer is None


def test_multi_head_model_trains_as_under_the_penalty_alone():
    def train_heads(plugin):
        torch.manual_seed(0)
        model = MTSimpleMLP(24, 32)
        strategy = build_strategy(model, [plugin], train_mb_size=8)
        for experience in build_benchmark([(x, y % 2) for x, y in TASKS], [0, 1, 2]).train_stream:
            torch.manual_seed(experience.current_experience)
            strategy.train(experience)
        return flatten_weights(model)

    plugin, undistilled = RetentionPlugin(), RetentionPlugin()
    undistilled.distillation.strength = 0
    assert torch.equal(train_heads(plugin), train_heads(undistilled))
    assert plugin.distillation.mixture is None


@pytest.mark.parametrize("factory", [RetentionPlugin, ClosedFormHeadPlugin])
def test_masked_loss_gets_solved_head_from_first_experience(factory):
    plugin = factory()
    train_model([plugin], criterion=MaskedCrossEntropy())
    assert plugin.head.experiences == 3


def test_head_is_not_enabled_after_first_experience():
    model, plugin = make_classifier(), RetentionPlugin()
    model[-1].requires_grad_(False)
    train_model([plugin], model, TASKS[:1])
    train_model([plugin], model.requires_grad_(True), TASKS[1:])
    assert plugin.head.layer is None


@pytest.mark.parametrize("factory", [RetentionPlugin, ClosedFormHeadPlugin])
def test_head_frozen_after_first_experience_is_still_solved(factory):
    plugin = factory()
    model = train_model([plugin], tasks=TASKS[:1])
    model[-1].requires_grad_(False)
    train_model([plugin], model, TASKS[1:])
    assert plugin.head.experiences == 3


def test_protect_accepts_mapping_of_tensors():
    class KeywordInputModel(nn.Sequential):
        def forward(self, pixels, labels):
            return {"logits": super().forward(pixels)}

    model, (x, y) = KeywordInputModel(make_classifier()), HELD_OUT
    ClosedFormHeadPlugin().protect(model, {"pixels": x, "labels": y})
    assert compute_accuracy(model[0], x, y) > 0.85


def test_thresholded_head_stays_sparse():
    with pytest.warns(ProjectionNotice, match="would be dense"):
        model = train_model([RetentionPlugin(), IHTPlugin(sparsity=0.8, per_layer=True)])
    assert float(get_layer_matrix(model[-1]).ne(0).float().mean()) <= 0.2


def test_rejects_plugin_that_rewrites_non_head_weights():
    rewriting_plugin = HookPlugin(after_training_exp=lambda strategy: strategy.model[0].weight.data.mul_(2))
    with pytest.raises(ValueError, match=r"rewritten protected weights.*'0\.weight'"):
        train_model([RetentionPlugin(), rewriting_plugin])


def test_deepcopy_preserves_settings():
    plugin = copy.deepcopy(RetentionPlugin(3, samples=None, free="0"))
    assert (plugin.memory.rule.strength, plugin.samples, plugin.memory.free) == (3, None, ("0",))


def collect_underfitting_warnings(plugins, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train_model(plugins, **options)
    return [str(warning.message) for warning in caught if "has not learned" in str(warning.message)]


def test_underfitting_warning_names_constrained_layers():
    messages = collect_underfitting_warnings([GPMPlugin(1.0, free="2")])
    assert len(messages) == 2
    assert "'0' (0%)" in messages[0]
    assert "'2'" not in messages[0]


def test_warns_on_underfitted_regression_task():
    tasks = [(x, x[:, 3 * task : 3 * task + 3]) for task, (x, _) in enumerate(TASKS[:2])]
    assert collect_underfitting_warnings([GPMPlugin(1.0)], model=nn.Linear(24, 3), tasks=tasks, criterion=nn.MSELoss())


def test_no_underfitting_warning_unless_protection_is_the_cause():
    assert not collect_underfitting_warnings([RetentionPlugin()])
    assert not collect_underfitting_warnings([GPMPlugin(1.0), ClosedFormHeadPlugin()])
    model = make_classifier()
    assert not collect_underfitting_warnings(
        [GPMPlugin(1.0)], model=model, optimizer=torch.optim.SGD(model.parameters(), 1e-9)
    )
