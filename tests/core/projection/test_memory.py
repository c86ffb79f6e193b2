import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avalanche_sparsegpm import Hard, Kronecker, ProjectionMemory, describe
from avalanche_sparsegpm.core.layers import convolution
from tests.helpers import build_mlp, compute_outputs, compute_relative_error, get_layer_matrix, make_random_tasks
from tests.zoo import ZOO


def compute_basis(x, threshold, layer=None, batch_size=None):
    memory = ProjectionMemory(Hard(threshold))
    memory.update(layer or nn.Linear(x.shape[1], 2, bias=False), x.split(batch_size or len(x)))
    return memory.basis("weight").double()


def compute_projector(basis):
    return basis @ basis.T


@pytest.mark.parametrize("threshold", [0.3, 0.9, 0.99])
@pytest.mark.parametrize("batch_size", [1, 7, 600])
def test_basis_matches_svd_at_any_batch_size(threshold, batch_size):
    x = torch.randn(600, 20) * torch.logspace(0, -1.5, 20) + 0.1
    _, singular, singular_vectors = torch.linalg.svd(x.double(), full_matrices=False)
    rank = int((singular.square().cumsum(0) < threshold * singular.square().sum()).sum()) + 1
    basis = compute_basis(x, threshold, batch_size=batch_size)
    assert basis.shape[1] == rank
    assert torch.allclose(compute_projector(basis), compute_projector(singular_vectors[:rank].T), atol=1e-5)


@pytest.mark.parametrize(
    ("x", "rank"),
    [
        (torch.randn(500, 5) @ torch.randn(5, 40), 5),
        (torch.randn(3, 40), 3),
        (torch.randn(100, 40) * (torch.arange(40) % 4 == 0), 10),
        (torch.eye(40)[:12], 12),
        (torch.randn(100, 6) * torch.logspace(2, -2, 6), 6),
        (torch.zeros(9, 40), 0),
    ],
    ids=["low_rank", "few_samples", "dead_units", "repeated_eigenvalues", "unequal_scales", "all_dead"],
)
def test_threshold_one_gives_exact_rank_and_pseudo_inverse_projector(x, rank):
    basis = compute_basis(x, 1)
    assert basis.shape[1] == rank
    assert torch.allclose(basis.T @ basis, torch.eye(rank).double(), atol=1e-6)
    assert torch.allclose(compute_projector(basis), torch.linalg.pinv(x.double(), rtol=1e-6) @ x.double(), atol=1e-5)


def test_repeated_data_do_not_increase_rank():
    model, x, memory = build_mlp(), torch.randn(7, 24), ProjectionMemory(Hard(1))
    for _ in range(20):
        memory.update(model, [x, x[:3]])
    assert [metrics["rank"] for metrics in memory.summary().values()] == [7, 7, 7]


def test_update_recovers_from_eigh_convergence_failure(monkeypatch):
    x = torch.randn(50, 10)
    expected = compute_projector(compute_basis(x, 0.8))

    def raise_convergence_error(*_):
        raise torch.linalg.LinAlgError("failed to converge")

    monkeypatch.setattr(torch.linalg, "eigh", raise_convergence_error)
    assert torch.allclose(compute_projector(compute_basis(x, 0.8)), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_convolution_covariance_matches_input_patches(dims, mode, monkeypatch):
    monkeypatch.setattr(convolution, "_MAX_CHUNK_ELEMENTS", 1)
    conv_class = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1]
    shapes = [(1, "same"), (1, "valid"), (2, 1), ((1, 2, 3)[:dims], (2, 0, 1)[:dims])]
    for (stride, padding), dilation, groups in itertools.product(shapes, (1, 2), (1, 2)):
        conv = conv_class(4, 6, (2, 3, 2)[:dims], stride, padding, dilation, groups, padding_mode=mode).double()
        x, seen = torch.randn(3, 4, *(5, 6, 4)[:dims]).double(), []

        class Spy(Hard):
            def update(self, state, moment, context, seen=seen):
                seen.append(moment)
                return super().update(state, moment, context)

        ProjectionMemory(Spy(1)).update(conv, [x])
        # E[yyᵀ] = W·E[xxᵀ]·Wᵀ holds only if the captured patches equal the layer's input patches.
        for moment, w, y in zip(seen, get_layer_matrix(conv).chunk(groups), conv(x).chunk(groups, 1), strict=True):
            y = y.detach().movedim(1, -1).flatten(0, -2)
            assert torch.allclose(w @ moment @ w.T, y.T @ y / len(y))


@pytest.mark.parametrize("rule", [Hard(0.9), Kronecker(1)])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_non_finite_activations_raise_and_leave_state_unchanged(rule, bad):
    model, memory = build_mlp(), ProjectionMemory(rule)
    memory.update(model, [torch.randn(5, 24)])
    before = memory.state_dict()
    model[2].bias.data[0] = bad
    with pytest.raises(ValueError, match="inputs of layer '4' are not finite"):
        memory.update(model, [torch.randn(5, 24)])
    torch.testing.assert_close(memory.state_dict()["states"], before["states"], rtol=0, atol=0)
    assert memory.experiences == 1


@pytest.mark.slow
def test_leak_is_bounded_after_10000_adam_steps():
    model, memory = nn.Linear(32, 8), ProjectionMemory(Hard(0.9))
    memory.update(model, [torch.randn(200, 32) * torch.logspace(0, -1, 32)])
    basis, initial_matrix = memory.basis("weight").double(), get_layer_matrix(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    x, y = torch.randn(64, 32), torch.randn(64, 8)

    def measure_leak():
        return float(
            ((get_layer_matrix(model) - initial_matrix) @ basis).norm()
            / (get_layer_matrix(model) - initial_matrix).norm()
        )

    with memory.protecting(model, optimizer):
        for _ in range(10_000):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
        assert measure_leak() < 1e-5
    assert measure_leak() < 1e-6


@pytest.mark.parametrize("optimizer", [partial(torch.optim.LBFGS, max_iter=2), torch.optim.Adagrad, torch.optim.Rprop])
def test_closure_optimizers_preserve_old_outputs(optimizer):
    model, memory, tasks = ZOO["norms"][0](), ProjectionMemory(Hard(1)), make_random_tasks()
    optimizer, reference_outputs = optimizer(model.parameters(), lr=0.02), None
    for x, y in tasks:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        with memory.protecting(model.train(), optimizer):
            losses = [optimizer.step(closure).item() for _ in range(4)]
        assert losses[-1] != losses[0]  # a projected quasi-Newton step need not descend
        memory.update(model, [x])
        reference_outputs = compute_outputs(model, x) if reference_outputs is None else reference_outputs
    assert compute_relative_error(compute_outputs(model, tasks[0][0]), reference_outputs) < 1e-4


def test_threshold_accepts_per_layer_values_and_growth():
    x = torch.randn(200, 24)

    def compute_ranks(threshold, **options):
        memory = ProjectionMemory(Hard(threshold, **options))
        for _ in range(2):
            memory.update(build_mlp(), [x])
        return [metrics["rank"] for metrics in memory.summary().values()]

    low, high = compute_ranks(0.5), compute_ranks(0.99)
    assert compute_ranks([0.5, 0.99, 0.5]) == compute_ranks({"2": 0.99, "*": 0.5}) == [low[0], high[1], low[2]]
    assert compute_ranks(0.5, growth=0.49) == high


def test_update_rejects_empty_or_exhausted_batches():
    with pytest.raises(ValueError, match="no samples"):
        ProjectionMemory(Hard(1)).update(build_mlp(), [])
    with pytest.raises(ValueError, match="no samples"):
        ProjectionMemory(Kronecker(1)).update(build_mlp(), iter([torch.randn(2, 24)]))


def test_oversized_layer_raises_unless_frozen_or_free():
    model, x = nn.Sequential(nn.Linear(140_000, 2), nn.ReLU(), nn.Linear(2, 2)), torch.randn(2, 140_000)
    with pytest.raises(ValueError, match=r"'0.weight' has 140000 inputs.*at most 131072.*free="):
        describe(model, x)
    assert describe(model, x, free="0").treatment["0.weight"] == "free"
    model[0].requires_grad_(False)
    assert describe(model, x).treatment["0.weight"] == "frozen"


def test_describe_reports_treatment_of_each_parameter():
    description = describe(ZOO["functional"][0](), (torch.randn(2, 64), torch.zeros(2)))
    assert {name for name, mode in description.treatment.items() if mode == "projected"} == {"shared", "head", "raw"}
    assert set(description.treatment.values()) == {"projected", "frozen"}

    description = describe(ZOO["transformer"][0](), torch.zeros(2, 2, dtype=torch.long))
    frozen = {
        name.split(".")[-2] if "." in name else name for name, mode in description.treatment.items() if mode == "frozen"
    }
    assert frozen == {"position", "norm1", "norm2"}
    assert description.gates == {"encoder.layers.0.linear1": 96, "encoder.layers.1.linear1": 96}
    assert "65 inputs in each of 3 blocks" in str(description)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_untraced_parameters_are_frozen():
    class MergeOnEvalLinear(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.update, self.merged = nn.Parameter(torch.ones(4, 4)), None

        def train(self, mode=True):
            self.merged = None if mode else self.update.detach().clone()
            return super().train(mode)

        def forward(self, x):
            return super().forward(x.to(self.weight).type_as(self.bias)) @ self.merged

    model = nn.Sequential(MergeOnEvalLinear().eval(), torch.jit.script(nn.Linear(4, 4)))
    assert describe(model, torch.randn(2, 4)).treatment == {
        "0.weight": "projected",
        "0.bias": "projected",
        "0.update": "frozen",
        "1.weight": "frozen",
        "1.bias": "frozen",
    }


def test_traced_attention_matches_multihead_attention():
    attention, traced_outputs = nn.MultiheadAttention(8, 2, batch_first=True), []
    x, mask = torch.randn(3, 5, 8), torch.arange(5) > torch.tensor([[2], [3], [4]])
    memory = ProjectionMemory(Hard(1))
    memory.update(
        attention,
        [x, x[0]],
        forward=lambda x: traced_outputs.append(attention(x, x, x, mask[0] if x.dim() == 2 else mask)),
    )
    torch.testing.assert_close(traced_outputs[:2], [attention(x, x, x, mask), attention(x[0], x[0], x[0], mask[0])])


def test_restarted_loop_keeps_reference_weights_until_update_or_accept():
    (old, _), (new, labels), _ = make_random_tasks()
    model, memory = build_mlp(), ProjectionMemory(Kronecker(1))
    memory.update(model, [old])

    def train_and_get_reference():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with memory.protecting(model, optimizer) as constraint_set:
            torch.nn.functional.cross_entropy(model(new), labels).backward()
            optimizer.step()
        return constraint_set.constraints["0.weight"].reference_weights

    assert torch.equal(train_and_get_reference(), train_and_get_reference())
    for start_new_task in (lambda: memory.accept(model), lambda: memory.update(model, [new])):
        start_new_task()
        weight = model[0].weight.detach().clone()
        assert torch.equal(train_and_get_reference()[0, :, :-1], weight)
