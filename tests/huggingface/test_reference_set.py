import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model

from avalanche_sparsegpm.huggingface.conversations import CHUNK_SIZE, TextWriter, create_writer
from avalanche_sparsegpm.huggingface.language_model import LanguageModel
from avalanche_sparsegpm.huggingface.reference_set import build_reference_set

from .chat_models import TEMPLATE, VOCABULARY, build_chat_model, build_tokenizer


@pytest.fixture(autouse=True)
def _isolate_cache_and_precision(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARSEGPM_CACHE", str(tmp_path))
    AcceleratorState._reset_state(reset_partial_state=True)


def build_references(model, template=TEMPLATE, draw_count=0, references=(), show_progress=False):
    writer = create_writer(LanguageModel(model, Accelerator(cpu=True)), build_tokenizer(template))
    return build_reference_set(writer, draw_count, references, is_main_process=True, show_progress=show_progress)


def list_token_ids(sequences):
    return [sequence.token_ids.tolist() for sequence in sequences]


def encode_tokens(text):
    return [VOCABULARY[token] for token in text.split()]


def test_conversations_follow_template_and_stop_at_its_delimiter(capsys):
    references = build_references(build_chat_model(), draw_count=1, show_progress=True)
    assert "Writing reference conversations" in capsys.readouterr().err
    for sequence in references.training:
        prompt, reply = (part.tolist() for part in sequence.token_ids.tensor_split([sequence.prompt_length]))
        assert prompt[:2] + prompt[-2:] == encode_tokens("<s> <user> <end> <assistant>")
        assert prompt.count(VOCABULARY["<s>"]) == 1
        assert VOCABULARY["<end>"] not in reply[:-1]
    training = list_token_ids(references.training)
    assert any(token_ids[-1] == VOCABULARY["<end>"] for token_ids in training)
    assert not any(token_ids in training for token_ids in list_token_ids(references.held_out))


@pytest.mark.parametrize("template", [TEMPLATE, None], ids=["chat", "base"])
def test_sequences_fit_in_short_context(template):
    references = build_references(build_chat_model(max_position_embeddings=16), template, references=["w1 " * 40])
    assert max(map(len, list_token_ids(references.held_out + references.additional))) <= 16


def test_user_prompts_and_conversations_get_new_replies():
    conversation = [{"role": "user", "content": "w2"}, {"role": "assistant", "content": "w3"}]
    additional = build_references(build_chat_model(), references=["w1", conversation]).additional
    prompts = [sequence.token_ids[: sequence.prompt_length].tolist() for sequence in additional]
    assert prompts == [encode_tokens(f"<s> <user> {word} <end> <assistant>") for word in ("w1", "w2")]


def test_base_model_keeps_every_token_of_user_text():
    additional = build_references(build_chat_model(), None, references=["w1 w2 " * 40]).additional
    assert [token for row in list_token_ids(additional) for token in row[1:]] == encode_tokens("w1 w2 " * 40)


def test_sampling_ignores_generation_config(tmp_path, monkeypatch):
    expected, model = build_references(build_chat_model()), build_chat_model()
    model.generation_config.update(do_sample=True, top_p=0.1, temperature=0.1, repetition_penalty=2.0)
    monkeypatch.setenv("SPARSEGPM_CACHE", str(tmp_path / "empty"))
    assert list_token_ids(build_references(model).held_out) == list_token_ids(expected.held_out)


def test_cache_is_reused_only_for_same_function_and_template(tmp_path, monkeypatch):
    calls, write_chunk = [], TextWriter.write_chunk
    monkeypatch.setattr(TextWriter, "write_chunk", lambda self, seed: calls.append(seed) or write_chunk(self, seed))
    model = build_chat_model()
    expected = list_token_ids(build_references(model).held_out)
    build_references(get_peft_model(build_chat_model(), LoraConfig(target_modules=["q_proj"])))
    assert len(calls) == 1
    next(tmp_path.rglob("0.pt")).write_bytes(b"corrupt")
    assert list_token_ids(build_references(model).held_out) == expected
    build_references(model, TEMPLATE.replace("<s>", "<s> w1 "))
    with torch.no_grad():
        model.get_input_embeddings().weight[-1] += 1  # the probe input lacks this token
    build_references(model)
    assert len(calls) == 4


def test_unwritable_cache_warns(tmp_path):
    (tmp_path / "conversations").touch()
    with pytest.warns(UserWarning, match="SPARSEGPM_CACHE"):
        assert len(build_references(build_chat_model()).held_out) == CHUNK_SIZE


@pytest.mark.slow
def test_size_is_bounded_for_long_runs(tmp_path):
    references = build_references(build_chat_model(max_position_embeddings=128), None, draw_count=10**9)
    torch.save(references.to_state(), tmp_path / "state.pt")
    assert len(references.training) == 256
    assert (tmp_path / "state.pt").stat().st_size < 5e6
