"""The library's invariants on a GPU. Skipped if CUDA is unavailable."""

import pytest
import torch

from avalanche_sparsegpm import (
    GPMPlugin,
    Hard,
    HeterogeneousDropoutPlugin,
    IHTPlugin,
    Kronecker,
    KWinnersPlugin,
    Retention,
    RetentionPlugin,
    Ridge,
    Scaled,
)
from avalanche_sparsegpm.benchmarks import MLP, permuted_mnist, swiss_roll
from avalanche_sparsegpm.core.constraints import fast_path
from avalanche_sparsegpm.core.precision import disable_tf32
from avalanche_sparsegpm.core.rules import quadratic_penalty
from avalanche_sparsegpm.core.tracing.forward_pass import enter_inspection_mode
from avalanche_sparsegpm.huggingface import ProjectionCallback

from . import helpers
from .helpers import (
    HookPlugin,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_accuracy,
    compute_relative_error,
    flatten_weights,
    make_blobs,
    make_random_tasks,
    measure_drift_and_loss_ratios,
    train_on_tasks,
)
from .huggingface.families import compute_logits, measure_logit_drift
from .huggingface.trainers import OLD, build_protected_llama, build_trainer
from .scenarios import (
    CASES,
    HELD_OUT,
    TASKS,
    AutocastStrategy,
    make_classifier,
    make_deep_classifier,
    make_incremental_classifier,
    run_case,
    train_model,
)
from .study.commands import read_statuses, run_small_study
from .zoo import OPTIMIZERS, ZOO

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
RULES = [Hard(0.9), Scaled(0.9, 1), Ridge(1), Kronecker(10), Retention()]


@pytest.fixture(autouse=True)
def _enable_tf32(monkeypatch):
    """Trains with TF32. Drift is measured without it, since it rounds outputs to three digits."""
    monkeypatch.setattr(helpers, "compute_outputs", disable_tf32("cuda")(helpers.compute_outputs))
    torch.set_float32_matmul_precision("high")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("case", CASES[::2], ids=lambda case: "-".join(map(str, case)))
def test_old_outputs_are_preserved(case):
    drift, loss_ratios = run_case(*case, [GPMPlugin(threshold=1)], "cuda")
    assert drift < 1e-4
    assert max(loss_ratios) < 1


@pytest.mark.parametrize("name", ZOO)
def test_kronecker_reduces_drift_on_every_model(name):
    drift, loss_ratios = run_case(name, "adam", "none", True, [GPMPlugin(rule=Kronecker(1000))], "cuda")
    assert drift < 0.6 * run_case(name, "adam", "none", True, [], "cuda")[0]
    assert max(loss_ratios) < 1


@pytest.mark.parametrize("make_model", [make_classifier, make_incremental_classifier, make_deep_classifier])
def test_retention_separates_classes_across_tasks(make_model):
    model = train_model([RetentionPlugin()], make_model(), device="cuda")
    assert compute_accuracy(model.cpu(), *HELD_OUT) > 0.8


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_pretrained_head_is_retained_when_protected_on_either_device(device):
    model, plugin = train_model([], tasks=[make_blobs([0, 1, 2, 3], [48] * 4)], device=device), RetentionPlugin()
    plugin.protect(model, make_blobs([0, 1, 2, 3], [100] * 4, 5)[0])
    train_model([plugin], model, TASKS[2:], device="cuda")
    assert compute_accuracy(model.cpu(), *HELD_OUT) > 0.8


def test_retention_state_moves_between_devices():
    model, plugin = make_classifier(), RetentionPlugin()
    for task, device in zip(TASKS, ["cpu", "cuda", "cpu"], strict=True):
        train_model([plugin], model, [task], device=device)
        state, plugin = plugin.state_dict(), RetentionPlugin()
        plugin.load_state_dict(state)
    assert compute_accuracy(model, *HELD_OUT) > 0.85


@pytest.mark.parametrize("options", [{}, {"bf16": True}, {"fp16": True}], ids=str)
@pytest.mark.parametrize("lora", [False, True])
def test_trainer_preserves_old_outputs(lora, options, tmp_path):
    model, memory = build_protected_llama(Hard(1), lora)
    reference_outputs = compute_logits(model, OLD)
    trainer = build_trainer(model, tmp_path, [ProjectionCallback(memory)], use_cpu=False, **options)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    inference_model = build_protected_llama(Hard(1), lora)[0]  # the trainer leaves autocast on its own model
    inference_model.load_state_dict(model.state_dict())
    assert measure_logit_drift(inference_model, OLD, reference_outputs) < 1e-4


def test_gates_and_thresholding_preserve_outputs_under_autocast():
    plugins = [
        GPMPlugin(threshold=1),
        KWinnersPlugin(k=32),
        HeterogeneousDropoutPlugin(alpha=0.2),
        IHTPlugin(sparsity=0.3),
    ]
    strategy = build_strategy(build_mlp(64, 64), plugins, strategy_class=AutocastStrategy, device="cuda")
    assert measure_drift_and_loss_ratios(strategy, make_random_tasks((64,)))[0] < 1e-4


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_gpu_weights_match_cpu_weights(rule, monkeypatch):
    monkeypatch.setattr(fast_path, "_MIN_GPU_MULTIPLY_COUNT", 0)
    monkeypatch.setattr(quadratic_penalty, "get_model_device", lambda model: "cpu")  # the same noise on both devices

    def train_on_device(device):
        model = build_mlp(input_size=6, hidden_size=8).double()
        torch.nn.init.ones_(model[0].bias), torch.nn.init.ones_(model[2].bias)  # no dead units: unique bases
        tasks = make_random_tasks((6,), sample_count=30, dtype=torch.float64)
        train_on_tasks(model, [GPMPlugin(rule=rule)], tasks, train_epochs=1, device=device)
        return flatten_weights(model).cpu()

    assert compute_relative_error(train_on_device("cuda"), train_on_device("cpu")) < 1e-6


@pytest.mark.parametrize("optimizer", ["nesterov_decay", "adam"])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_step_does_not_synchronize_with_host(rule, optimizer):
    model = build_mlp().cuda()
    plugins = [
        GPMPlugin(rule=rule),
        KWinnersPlugin(k=8),
        HeterogeneousDropoutPlugin(alpha=1),
        IHTPlugin(sparsity=0.1),
    ]
    sync_check = HookPlugin(
        before_training_iteration=lambda _: torch.cuda.set_sync_debug_mode("error"),
        after_training_iteration=lambda _: torch.cuda.set_sync_debug_mode("default"),
    )
    strategy = build_strategy(model, [*plugins, sync_check], OPTIMIZERS[optimizer](model.parameters()), device="cuda")
    try:
        strategy.train(build_benchmark(make_random_tasks(sample_count=60)).train_stream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(state.is_cuda for state in plugins[0].memory.states["0.weight"][0].values())


def test_inspection_of_cpu_model_restores_gpu_random_state():
    expected = torch.cuda.get_rng_state_all()
    with enter_inspection_mode(build_mlp()):
        torch.manual_seed(1)
    assert all(map(torch.equal, torch.cuda.get_rng_state_all(), expected))


def test_cpu_state_protects_model_on_gpu():
    tasks, gpm, restored = make_random_tasks(), GPMPlugin(threshold=1), GPMPlugin(threshold=1)
    model = train_on_tasks(build_mlp(), [gpm], tasks[:1]).model
    restored.load_state_dict(gpm.state_dict())
    reference_outputs = model(tasks[0][0]).detach()
    train_on_tasks(model, [restored], tasks[1:], device="cuda")
    assert compute_relative_error(model.cpu()(tasks[0][0]).detach(), reference_outputs) < 1e-4


def test_gpu_resident_benchmarks_match_cpu_data(mnist_root):
    for make_benchmark, sizes in [
        (lambda **o: permuted_mnist(2, root=mnist_root, **o), [784, 8, 10]),
        (swiss_roll, [2, 8, 2]),
    ]:
        experience = make_benchmark(device="cuda").train_stream[1]
        assert torch.allclose(experience.dataset[3][0].cpu(), make_benchmark().train_stream[1].dataset[3][0], atol=1e-6)
        build_strategy(MLP(sizes), [GPMPlugin(threshold=0.9)], device="cuda", train_mb_size=32).train(experience)


def test_study_finishes_every_method(tmp_path):
    methods = "gpm+k+hd,sgp+iht,ridge,kron,retain,joint,ewc,si,lwf,er,er-ace,der,gem,agem"
    run_small_study("--device", "cuda", "--methods", methods, out=tmp_path)
    assert read_statuses(tmp_path) == ["finished"] * 14
