"""Weights that stack one matrix per expert."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from avalanche_sparsegpm import Hard, Kronecker, ProjectionMemory, Retention, Ridge, Scaled
from tests.helpers import compute_relative_error
from tests.huggingface.families import VOCABULARY_SIZE, compute_logits, make_tokens, measure_logit_drift
from tests.huggingface.families import train_protected as train_language_model

EXPERT_COUNT, WIDTH = 3, 8


def apply_in_loop(x, experts, multiply):
    return torch.cat([multiply(x[experts == expert], expert) for expert in experts.unique()])


def compute_offsets(experts):
    return experts.bincount(minlength=EXPERT_COUNT).cumsum(0).int()


def mask_rows(x, experts):
    return F.one_hot(experts, EXPERT_COUNT).T[..., None] * x


# The matrices are square, so a wrong orientation fails the invariant instead of raising an error.
PRODUCTS = {
    "linear": lambda w, x, e: apply_in_loop(x, e, lambda rows, i: F.linear(rows, w[i])),
    "matmul": lambda w, x, e: apply_in_loop(x, e, lambda rows, i: rows @ w[int(i) - EXPERT_COUNT]),
    "transposed slice": lambda w, x, e: apply_in_loop(x, e, lambda rows, i: rows @ w[i].T),
    "slice of transpose": lambda w, x, e: apply_in_loop(x, e, lambda rows, i: F.linear(rows, w.mT[i])),
    "iteration": lambda w, x, e: torch.cat([x[e == i] @ matrix for i, matrix in enumerate(w)]),
    "grouped_mm": lambda w, x, e: F.grouped_mm(x, w, offs=compute_offsets(e)),
    "transposed grouped_mm": lambda w, x, e: F.grouped_mm(x, w.transpose(-2, -1), offs=compute_offsets(e)),
    "bmm": lambda w, x, e: torch.bmm(mask_rows(x, e), w).sum(0),
    "permuted matmul": lambda w, x, e: (mask_rows(x, e) @ w.permute(0, 2, 1)).sum(0),
    "gather on the right": lambda w, x, e: torch.bmm(x.flip(0)[:, None], w[e.flip(0)])[:, 0],
    "gather on the left": lambda w, x, e: torch.bmm(w[e], x[..., None])[..., 0],
}
UNSUPPORTED_USES = {
    "also elementwise": lambda w, x, e: x @ w[0] + w[1].sum(0),
    "both orientations": lambda w, x, e: x @ w[0] + x @ w[1].T,
    "lookup": lambda w, x, e: x @ w[0] + F.embedding(e, w[1]),
    "other axes": lambda w, x, e: x[:, :EXPERT_COUNT] @ w.transpose(0, 1)[0],
    "convolution": lambda w, x, e: F.conv1d(x[..., None].expand(-1, -1, WIDTH), w.mT),
}


class Experts(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product, self.stack = product, nn.Parameter(torch.randn(EXPERT_COUNT, WIDTH, WIDTH))

    def forward(self, x, experts):
        return self.product(self.stack, x, experts)


def train_experts(model, memory):
    """Returns the drift on five rows that use experts 0 and 2, and final loss / initial loss on other rows."""
    old_batch, new_batch = (
        (torch.randn(5, WIDTH), torch.tensor([0, 0, 2, 2, 2])),
        (torch.randn(3, WIDTH), torch.arange(3)),
    )
    expected, optimizer, losses = model(*old_batch).detach(), torch.optim.Adam(model.parameters(), 0.05), []
    memory.update(model, [old_batch])
    memory.load_state_dict(memory.state_dict(), model)
    with memory.protecting(model, optimizer):
        for _ in range(16):
            optimizer.zero_grad()
            losses.append(model(*new_batch).square().mean())
            losses[-1].backward()
            optimizer.step()
    return compute_relative_error(model(*old_batch).detach(), expected), (losses[-1] / losses[0]).item()


@pytest.mark.parametrize("product", PRODUCTS)
def test_each_expert_protects_only_its_own_rows(product):
    memory = ProjectionMemory(Hard(1))
    drift, loss_ratio = train_experts(Experts(PRODUCTS[product]), memory)
    assert drift < 1e-5
    assert loss_ratio < 0.5
    assert [memory.basis("stack", block).shape[1] for block in range(EXPERT_COUNT)] == [2, 0, 3]


@pytest.mark.parametrize("product", PRODUCTS)
def test_traced_product_equals_untraced_product(product):
    model, outputs = Experts(PRODUCTS[product]), []
    batch = (torch.randn(5, WIDTH), torch.tensor([0, 0, 2, 2, 2]))
    model.register_forward_hook(lambda module, args, output: outputs.append(output))
    ProjectionMemory(Hard(1)).update(model, [batch])
    assert torch.allclose(outputs[0], model(*batch), atol=1e-5)


@pytest.mark.parametrize("rule", [Scaled(1, 100), Ridge(100), Kronecker(1e5), Retention(1e4)], ids=type)
def test_soft_rules_reduce_drift_with_an_unused_expert(rule):
    drift, loss_ratio = train_experts(Experts(PRODUCTS["linear"]), ProjectionMemory(rule))
    torch.manual_seed(0)
    assert drift < 0.2 * train_experts(Experts(PRODUCTS["linear"]), ProjectionMemory(Kronecker(0)))[0]
    assert loss_ratio < 0.9


@pytest.mark.parametrize("use", UNSUPPORTED_USES)
def test_any_other_use_freezes_the_stack(use):
    model, memory = Experts(UNSUPPORTED_USES[use]), ProjectionMemory(Hard(1))
    assert train_experts(model, memory) == (0, 1)
    assert memory.treatment(model) == {"stack": "frozen"}


def build_mixture(family, implementation):
    sizes = {"vocab_size": VOCABULARY_SIZE, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "num_local_experts": 4}
    config = hf.AutoConfig.for_model(family, **sizes, num_experts_per_tok=2, initializer_range=0.1)
    return hf.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)


@pytest.mark.parametrize(
    ("family", "implementation"),
    [("mixtral", "eager"), ("mixtral", "batched_mm"), ("gpt_oss", "grouped_mm"), ("llama4_text", "eager")],
)
def test_experts_of_language_model_train_and_hold(family, implementation):
    model, memory = build_mixture(family, implementation), ProjectionMemory(Hard(1))
    old_batch = {"input_ids": make_tokens(0)}
    expected = compute_logits(model, old_batch)
    stacks = {parameter: parameter.detach().clone() for parameter in model.parameters() if parameter.dim() == 3}
    memory.update(model, [old_batch])
    train_language_model(model, memory, {"input_ids": make_tokens(1)}, step_count=3)
    assert measure_logit_drift(model, old_batch, expected) < 1e-4
    assert [torch.equal(*pair) for pair in stacks.items()] == [False, False]


def test_routing_does_not_disable_padding_detection():
    ids, memory = F.pad(make_tokens(0), (0, 4)), ProjectionMemory(Hard(1))
    memory.update(build_mixture("mixtral", "grouped_mm"), [{"input_ids": ids, "attention_mask": ids != 0}])
    assert memory.summary()["lm_head"]["rank"] == 6
