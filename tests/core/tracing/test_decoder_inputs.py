"""Encoder-decoder models whose batches have no labels."""

import pytest
import torch
import transformers as hf

from avalanche_sparsegpm import Hard, ProjectionMemory, Retention
from avalanche_sparsegpm.core.tracing import decoder_inputs
from tests.huggingface.families import (
    build_family_model,
    compute_logits,
    make_batch,
    make_tokens,
    measure_logit_drift,
    train_protected,
)


@pytest.fixture
def t5(monkeypatch):
    monkeypatch.setattr(decoder_inputs, "_MAX_NEW_TOKEN_COUNT", 4)
    model = build_family_model("t5")
    model.generation_config.decoder_start_token_id = 0
    for parameter in model.decoder.block.parameters():  # otherwise the tied head only repeats the start token
        parameter.detach().mul_(3)
    return model


@pytest.mark.parametrize("batch", [make_tokens(0), {"input_ids": make_tokens(0)}], ids=["tensor", "mapping"])
def test_logits_of_own_greedy_output_are_preserved(t5, batch):
    generated = t5.generate(make_tokens(0), max_new_tokens=4)
    assert generated.any()
    old_batch, memory = {"input_ids": make_tokens(0), "decoder_input_ids": generated[:, :-1]}, ProjectionMemory(Hard(1))
    expected = compute_logits(t5, old_batch)
    memory.update(t5, [batch])
    assert train_protected(t5, memory, make_batch("t5", 1), step_count=5) < 0.9
    assert measure_logit_drift(t5, old_batch, expected) < 1e-4


def test_each_batch_is_generated_once_for_all_passes(t5, monkeypatch):
    calls, generate = [], t5.generate
    monkeypatch.setattr(t5, "generate", lambda **options: calls.append(options) or generate(**options))
    ProjectionMemory(Retention()).update(t5, [make_tokens(0), make_tokens(1)])
    assert len(calls) == 2


def test_positions_after_end_token_are_masked(t5, monkeypatch):
    sequences = torch.tensor([[1, 5, 1, 0, 0], [1, 5, 6, 7, 1]])
    monkeypatch.setattr(t5, "generate", lambda **options: {"sequences": sequences})
    batch = decoder_inputs.DecoderInputGenerator(t5).complete_batch(make_tokens(0))
    assert batch["decoder_attention_mask"].tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]


def test_model_that_derives_its_decoder_inputs_gets_none():
    config = hf.BartConfig(vocab_size=16, d_model=16, encoder_layers=0, decoder_layers=0, max_position_embeddings=8)
    batch = {"input_ids": make_tokens(0)}
    assert decoder_inputs.DecoderInputGenerator(hf.BartForConditionalGeneration(config)).complete_batch(batch) is batch


def test_model_without_generate_names_the_missing_argument(t5):
    with pytest.raises(ValueError, match=r"T5Model cannot generate.*Add decoder_input_ids"):
        ProjectionMemory(Retention()).update(hf.T5Model(t5.config), [make_tokens(0)])
