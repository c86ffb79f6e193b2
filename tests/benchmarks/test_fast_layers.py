import pytest
import torch
import torch.nn.functional as F

from avalanche_sparsegpm import Hard, ProjectionMemory
from avalanche_sparsegpm.benchmarks import AlexNet, MultiHeadAlexNet, fast_layers
from avalanche_sparsegpm.benchmarks.fast_layers import Bfloat16Conv2d, BulkDropout


@pytest.fixture(params=[False, True], ids=["float32", "bfloat16"])
def has_kernels(request, monkeypatch):
    monkeypatch.setattr(fast_layers, "has_bfloat16_kernels", lambda device: request.param)
    return request.param


def make_layer_pair(factory):
    reference, fast = factory(fast=False), factory(fast=True)
    fast.load_state_dict(reference.state_dict())
    return reference, fast


@pytest.mark.parametrize(
    ("factory", "task_labels"),
    [
        (lambda fast: AlexNet(3, fast=fast), ()),
        (lambda fast: MultiHeadAlexNet(1, 3, dropout=False, fast=fast), (torch.zeros(8, dtype=torch.long),)),
    ],
)
def test_fast_model_matches_reference_outputs_and_approximates_gradients(factory, task_labels, has_kernels):
    torch.manual_seed(0)
    reference, fast = make_layer_pair(factory)
    x, y = torch.randn(8, 3, 32, 32), torch.randint(3, (8,))
    assert torch.equal(reference.eval()(x, *task_labels), fast.eval()(x, *task_labels))
    for model in (reference, fast):
        F.cross_entropy(model.train()(x, *task_labels), y).backward()
    for exact, rounded in zip(reference.parameters(), fast.parameters(), strict=True):
        assert rounded.grad.dtype == torch.float32
        assert F.cosine_similarity(exact.grad.flatten(), rounded.grad.flatten(), dim=0) > 0.9


def test_convolution_trains_in_bfloat16_only_with_kernels(has_kernels):
    layer, images = Bfloat16Conv2d(3, 4, 2), torch.randn(2, 3, 5, 5)
    assert layer(images).dtype == (torch.bfloat16 if has_kernels else torch.float32)
    assert layer.eval()(images).dtype == torch.float32


@pytest.mark.parametrize("drop_rate", [0.2, 0.5])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_bulk_dropout_has_expected_rate_and_is_seeded(drop_rate, memory_format):
    dropout, x = BulkDropout(drop_rate), torch.ones(9, 7, 31, 31).contiguous(memory_format=memory_format)
    torch.manual_seed(0)
    first, second = dropout(x), dropout(x)
    assert first.unique().tolist() == [0, 1 / (1 - drop_rate)]
    assert (first == 0).float().mean((0, 2, 3)).tolist() == pytest.approx([drop_rate] * 7, abs=0.02)
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    assert torch.equal(dropout(x), first)
    assert torch.equal(dropout.eval()(x), x)


@pytest.mark.slow
def test_hard_rule_preserves_outputs_of_fast_model(has_kernels):
    torch.manual_seed(0)
    model, old_inputs = AlexNet(3, dropout=True, fast=True), torch.randn(2, 3, 32, 32)
    memory, optimizer = ProjectionMemory(Hard(1)), torch.optim.SGD(model.parameters(), lr=0.1)
    memory.update(model, [old_inputs])
    before, weights = model.eval()(old_inputs), model.conv3.weight.clone()
    with memory.protecting(model.train(), optimizer):
        F.cross_entropy(model(torch.randn(4, 3, 32, 32)), torch.randint(3, (4,))).backward()
        optimizer.step()
    assert not torch.equal(model.conv3.weight, weights)
    assert (model.eval()(old_inputs) - before).norm() < 1e-4 * before.norm()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_fast_model_supports_dtype_conversion(dtype, has_kernels):
    reference, fast = (model.to(dtype) for model in make_layer_pair(lambda fast: AlexNet(3, fast=fast)))
    x = torch.randn(2, 3, 32, 32, dtype=dtype)
    assert fast.train()(x).dtype == dtype
    assert torch.equal(reference.eval()(x), fast.eval()(x))
