import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from avalanche_sparsegpm import Hard, Kronecker, KWinners, ProjectionMemory, Retention, Ridge, Scaled, describe
from avalanche_sparsegpm.core.hyperparameters import Hyperparameters
from avalanche_sparsegpm.huggingface import own_samples
from tests.helpers import compute_relative_error

from .families import (
    FAMILIES,
    VOCABULARY_SIZE,
    WIDTH,
    build_family_model,
    compute_logits,
    make_batch,
    make_tokens,
    measure_logit_drift,
    train_protected,
)

RULES = {
    "hard": lambda: Hard(1),
    "scaled": lambda: Scaled(1, 100),
    "ridge": lambda: Ridge(100),
    "kronecker": lambda: Kronecker(3000),
    "retention": lambda: Retention(100),
}


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_weight_matrix_is_protected_and_trainable(family, rule):
    def run_training(memory, protect):
        model, old_batch = build_family_model(family), make_batch(family, 0)
        reference_logits, initial_weights = (
            compute_logits(model, old_batch),
            {name: p.detach().clone() for name, p in model.named_parameters()},
        )
        if protect:
            memory.update(model, [old_batch])
        # EKFAC models the first-order change of the outputs, so these rules need a small learning rate.
        loss_ratio = train_protected(
            model, memory, make_batch(family, 1), learning_rate=5e-4 if rule in ("kronecker", "retention") else 3e-3
        )
        changed_names = {name for name, p in model.named_parameters() if not torch.equal(p, initial_weights[name])}
        return model, measure_logit_drift(model, old_batch, reference_logits), loss_ratio, changed_names

    memory = ProjectionMemory(RULES[rule]())
    model, drift, loss_ratio, changed_names = run_training(memory, protect=True)
    assert drift < (1e-4 if rule == "hard" else 0.3 * run_training(ProjectionMemory(Hard(1)), protect=False)[1])
    assert loss_ratio < 0.95
    modules, treatment = dict(model.named_modules()), memory.treatment(model)
    for name, parameter in model.named_parameters():
        owner = modules[name.rpartition(".")[0]]
        is_matrix = name.endswith("weight") and parameter.dim() > 1
        is_scale = name.endswith("weight") and "Norm" in type(owner).__name__
        if is_matrix or (is_scale and rule in ("ridge", "kronecker", "retention")):
            assert treatment[name] == "projected", name
            # Embedding rows of old tokens are frozen, and a 7×7 kernel on one pixel uses only its centre weight.
            assert name in changed_names or isinstance(owner, nn.Embedding) or "dwconv" in name, name


@pytest.mark.parametrize("family", FAMILIES)
def test_default_gates_are_detected_and_change_logits(family):
    model, inputs = build_family_model(family), make_batch(family, 0)
    gates, before = describe(model, inputs).gates, compute_logits(model, inputs)
    assert list(gates.values()) == {
        "bert": [64, WIDTH],
        "gpt2": [4 * WIDTH],
        "t5": [64, 64],
        "resnet": [32],
        "convnext": [96],
    }.get(family, [64])
    KWinners(k=2).attach(model, inputs)
    assert measure_logit_drift(model, inputs, before) > 1e-4


def pad_inputs(inputs, side, extra=5):
    def pad_ids(ids):
        return F.pad(ids, (extra, 0) if side == "left" else (0, extra))

    masks = {key.replace("input_ids", "attention_mask"): pad_ids(torch.ones_like(ids)) for key, ids in inputs.items()}
    return {key: pad_ids(ids) for key, ids in inputs.items()} | masks


def compute_ranks(model, inputs, **options):
    memory = ProjectionMemory(Hard(1))
    memory.update(model, [inputs], **options)
    return {name: metrics["rank"] for name, metrics in memory.summary().items()}


@pytest.mark.parametrize(("family", "side"), [("bert", "right"), ("gpt2", "right"), ("llama", "left"), ("t5", "right")])
def test_masked_padding_adds_no_rank_and_unmasked_tokens_are_protected(family, side):
    model, plain = build_family_model(family), make_batch(family, 0)
    inputs = hf.BatchEncoding(pad_inputs(plain, side))
    assert compute_ranks(model, inputs) == compute_ranks(model, plain)
    memory, reference_logits = ProjectionMemory(Hard(1)), compute_logits(model, inputs)
    memory.update(model, [inputs])
    train_protected(model, memory, make_batch(family, 1), step_count=5)
    token_mask = inputs["attention_mask"].bool() if reference_logits.dim() == 3 else slice(None)
    assert compute_relative_error(compute_logits(model, inputs)[token_mask], reference_logits[token_mask]) < 1e-4


def test_padding_does_not_change_importance():
    def compute_importance(inputs):
        memory = ProjectionMemory(Kronecker(1))
        memory.update(build_family_model("gpt2"), [inputs] * 30)
        return memory.summary()["transformer.h.0.mlp.c_proj"]["mean_importance"]

    assert compute_importance(pad_inputs(make_batch("gpt2", 0), "right", 12)) == pytest.approx(
        compute_importance(make_batch("gpt2", 0)), rel=0.2
    )


def test_retention_output_term_is_independent_of_sequence_length(monkeypatch):
    monkeypatch.setattr(Retention, "hyperparameters", Hyperparameters(feature_weight=0.0))

    def compute_importance(length):
        model, memory = build_family_model("gpt2"), ProjectionMemory(Retention())
        memory.update(model, [{"input_ids": torch.randint(VOCABULARY_SIZE, (320 // length, length))}])
        return memory.summary()["transformer.h.0.mlp.c_proj"]["mean_importance"]

    assert compute_importance(16) == pytest.approx(compute_importance(2), rel=0.4)


def test_encoder_mask_is_not_applied_to_decoder_of_same_length():
    model, inputs = build_family_model("t5"), make_batch("t5", 0)
    inputs["attention_mask"] = torch.tensor([[1, 1, 0], [1, 0, 0]])
    ranks = compute_ranks(model, inputs)
    assert ranks["encoder.block.0.layer.0.SelfAttention.q"] == ranks["decoder.block.0.layer.1.EncDecAttention.k"] == 3
    assert ranks["decoder.block.0.layer.0.SelfAttention.q"] == 6


def test_padding_that_affects_outputs_is_protected():
    class UnmaskedMeanPooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = build_family_model("bert").bert, nn.Linear(WIDTH, 2)

        def forward(self, ids):
            return self.head(self.encoder(ids, attention_mask=ids != 0).last_hidden_state.mean(1))

    assert (
        compute_ranks(UnmaskedMeanPooling(), F.pad(make_tokens(0), (0, 4)))["encoder.encoder.layer.0.output.dense"]
        == 14
    )


@pytest.mark.parametrize("rule", [Hard(0.9), Kronecker(1)], ids=["hard", "kronecker"])
def test_vocabulary_head_state_is_independent_of_vocabulary_size(rule):
    config = hf.LlamaConfig(
        vocab_size=9000, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model, memory = hf.LlamaForCausalLM(config), ProjectionMemory(rule)
    memory.update(model, [{"input_ids": make_tokens(0), "labels": make_tokens(0)}])
    assert sum(value.numel() for value in memory.states["lm_head.weight"][0].values()) < 400
    ProjectionMemory(rule).load_state_dict(memory.state_dict(), model)
    assert train_protected(model, memory, {"input_ids": make_tokens(1)}, step_count=5) < 1


def test_language_model_softmax_uses_vocabulary_axis():
    model, memory = build_family_model("llama"), ProjectionMemory(Kronecker(1))
    memory.update(model, [make_batch("llama", 0)] * 20)
    state = memory.states["lm_head.weight"][0]
    # Softmax is shift-invariant, so the constant vector is the only eigenvector with eigenvalue zero.
    assert state["outputs"][:, -1].abs().min() == pytest.approx(VOCABULARY_SIZE**-0.5, rel=1e-2)


@pytest.mark.parametrize("rule", ["hard", "kronecker"])
def test_rules_reduce_drift_in_bfloat16(rule):
    def run_training(protect):
        model, memory = build_family_model("llama").bfloat16(), ProjectionMemory(RULES[rule]())
        reference_logits = compute_logits(model, old_batch := make_batch("llama", 0))
        if protect:
            memory.update(model, [old_batch])
        assert train_protected(model, memory, make_batch("llama", 1)) < 0.9
        return measure_logit_drift(model, old_batch, reference_logits)

    assert run_training(protect=True) < 0.15 * run_training(protect=False)


def test_own_samples_is_seeded_and_restores_mode_and_rng_state():
    model, state = build_family_model("gpt2").train(), torch.get_rng_state()
    first, repeated, other = (own_samples(model, 5, 8, batch_size=2, seed=seed) for seed in (0, 0, 1))
    assert [tuple(b["input_ids"].shape) for b in first] == [(2, 8), (2, 8), (1, 8)]
    assert torch.equal(first[0]["input_ids"], repeated[0]["input_ids"])
    assert not torch.equal(first[0]["input_ids"], other[0]["input_ids"])
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)
    for family in ("bert", "t5"):
        with pytest.raises(ValueError, match="not a causal language model"):
            own_samples(build_family_model(family))
    with pytest.raises(ValueError, match="length is 64, but max_position_embeddings is 16"):
        own_samples(model)
