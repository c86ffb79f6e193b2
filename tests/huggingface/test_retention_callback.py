import socket
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    LlamaForSequenceClassification,
    T5Config,
    T5ForConditionalGeneration,
)
from transformers.integrations import TensorBoardCallback

from avalanche_sparsegpm import ProjectionNotice
from avalanche_sparsegpm.huggingface import RetentionCallback

from ..helpers import start_python, wait_for_success
from . import retention_worker
from .chat_models import (
    QUIET_OPTIONS,
    TASK_PROMPT,
    TASK_REPLY,
    build_chat_model,
    build_chat_trainer,
    build_tokenizer,
)

SGD_OPTIONS = {"optim": "sgd", "learning_rate": 0.1}


def train_with_callback(model, directory, max_kl=0.03, reference=None, **options):
    callback = RetentionCallback(max_kl, reference)
    build_chat_trainer(model, directory, [callback], **options).train()
    return callback.report


def add_adapter(model):
    return get_peft_model(model, LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def load_quantized_model(directory):
    pytest.importorskip("bitsandbytes")
    build_chat_model(hidden_size=64).save_pretrained(directory)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(directory, quantization_config=config, device_map="cpu")
    return add_adapter(prepare_model_for_kbit_training(model))


@pytest.mark.slow
def test_holds_budget_and_learns_task(tmp_path):
    model = build_chat_model()
    with warnings.catch_warnings():
        warnings.simplefilter("error", ProjectionNotice)
        report = train_with_callback(model, tmp_path, max_kl=0.01, max_steps=150)
    assert report.kl == pytest.approx(0.01, rel=0.25)
    logits = model(torch.tensor([TASK_PROMPT + TASK_REPLY])).logits[0]
    assert logits[len(TASK_PROMPT) - 1 : -1].argmax(1).tolist() == TASK_REPLY


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build_model", "options"),
    [
        (lambda directory: add_adapter(build_chat_model()), {"learning_rate": 0.01}),
        (load_quantized_model, {}),
        (lambda directory: build_chat_model(), {"bf16": True}),
        (lambda directory: build_chat_model(), {"template": None}),
    ],
    ids=["lora", "qlora", "bf16", "base model"],
)
def test_reduces_forgetting(build_model, options, tmp_path):
    unprotected, protected = (
        train_with_callback(build_model(tmp_path), tmp_path, max_kl, max_steps=20, **options) for max_kl in (None, 1e-3)
    )
    assert 0 < protected.kl < 0.5 * unprotected.kl


@pytest.mark.slow
def test_reduces_forgetting_under_sft_trainer_with_packing(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    messages = [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3 w4"}]
    data = datasets.Dataset.from_list([{"messages": messages}] * 64)
    config = trl.SFTConfig(tmp_path, packing=True, max_length=32, max_steps=20, learning_rate=3e-3, **QUIET_OPTIONS)
    unprotected, protected = RetentionCallback(None), RetentionCallback(1e-3)
    for callback in (unprotected, protected):
        trl.SFTTrainer(
            build_chat_model(), config, None, data, processing_class=build_tokenizer(), callbacks=[callback]
        ).train()
    assert 0 < protected.report.kl < 0.5 * unprotected.report.kl


@pytest.mark.parametrize(
    "options",
    [{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}, {"activation_checkpointing": True}],
    ids=["accumulation", "activation checkpointing"],
)
def test_option_leaves_weights_unchanged(options, tmp_path):
    expected, actual = build_chat_model(), build_chat_model()
    train_with_callback(expected, tmp_path, **SGD_OPTIONS)
    train_with_callback(actual, tmp_path, **SGD_OPTIONS | options)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_measuring_leaves_training_with_dropout_unchanged(tmp_path):
    expected, actual = (build_chat_model(attention_dropout=0.5) for _ in range(2))
    build_chat_trainer(expected, tmp_path, []).train()
    report = train_with_callback(actual, tmp_path, max_kl=None)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert report.kl > 0.01
    assert report.weight == 0


def test_unchanged_model_has_no_forgetting(tmp_path):
    report = train_with_callback(build_chat_model(attention_dropout=0.5), tmp_path, learning_rate=0.0)
    assert report.kl < 1e-5
    assert report.top_token_agreement == report.first_token_agreement == 1
    assert [reply.after for reply in report.changed_replies] == [reply.before for reply in report.changed_replies]


def test_reference_prompts_are_protected(tmp_path):
    """The task's own prompt as a reference opposes the task."""
    losses = []
    for reference in (None, ["w4 w5 w6"]):
        trainer = build_chat_trainer(build_chat_model(), tmp_path, [RetentionCallback(1e-3, reference)], max_steps=20)
        trainer.train()
        losses.append(trainer.evaluate()["eval_loss"])
    assert losses[1] > losses[0] + 0.1


def test_metrics_reach_log_history_and_tensorboard(tmp_path):
    callback, tensorboard = RetentionCallback(), TensorBoardCallback(SummaryWriter(tmp_path))
    trainer = build_chat_trainer(build_chat_model(), tmp_path, [tensorboard, callback], logging_steps=2)
    trainer.train()
    history = [entry["retention/kl"] for entry in trainer.state.log_history]
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.value for event in events.Scalars("train/retention/kl")] == pytest.approx(history)
    assert "train/retention/top_token_agreement" in events.Tags()["scalars"]
    assert len(history) == 3
    assert history[-1] == callback.report.kl


def test_missed_budget_warns_and_report_lists_changed_replies(tmp_path):
    with pytest.warns(ProjectionNotice, match="budget was missed.*max_kl is 0.0001"):
        report = train_with_callback(build_chat_model(), tmp_path, max_kl=1e-4, learning_rate=0.03)
    divergences = [reply.kl for reply in report.changed_replies]
    assert divergences == sorted(divergences, reverse=True)
    assert divergences[-1] > report.kl
    reply = report.changed_replies[0]
    assert reply.before != reply.after
    assert all(text in str(report) for text in (reply.prompt, reply.before, reply.after))


@pytest.mark.slow
def test_warns_if_budget_prevents_learning(tmp_path):
    with pytest.warns(ProjectionNotice, match="has not learned.*Raise max_kl"):
        train_with_callback(build_chat_model(), tmp_path, max_kl=1e-8, max_steps=40, learning_rate=3e-4)


def test_resumed_run_equals_uninterrupted_run_without_cache(tmp_path, monkeypatch):
    expected, actual, callback = build_chat_model(), build_chat_model(), RetentionCallback()
    report = train_with_callback(expected, tmp_path, max_steps=6, save_strategy="steps", save_steps=3)
    monkeypatch.setenv("SPARSEGPM_CACHE", str(tmp_path / "empty"))
    build_chat_trainer(actual, tmp_path / "other", [callback], max_steps=6).train(str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert callback.report == report


def test_report_describes_best_model_if_it_is_loaded(tmp_path):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "lr_scheduler_type": "constant"}
    best = train_with_callback(build_chat_model(), tmp_path, **options)
    expected = train_with_callback(build_chat_model(), tmp_path, max_steps=2, lr_scheduler_type="constant")
    assert best.kl == pytest.approx(expected.kl)


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: LlamaForSequenceClassification(build_chat_model().config),
        lambda: T5ForConditionalGeneration(T5Config(vocab_size=64, d_model=8, d_ff=8, num_layers=1, num_heads=1)),
        lambda: torch.nn.Linear(2, 2),
    ],
    ids=["classifier", "encoder-decoder", "plain module"],
)
def test_rejects_other_models(build_model, tmp_path):
    with pytest.raises(ValueError, match=r"needs a causal language model.*ProjectionCallback"):
        train_with_callback(build_model(), tmp_path, remove_unused_columns=False)


def test_rejects_trainer_without_tokenizer(tmp_path):
    trainer = build_chat_trainer(build_chat_model(), tmp_path, [RetentionCallback()])
    trainer.processing_class = trainer.data_collator.tokenizer = None
    with pytest.raises(ValueError, match="processing_class=tokenizer"):
        trainer.train()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_kl": 0}, ValueError, "max_kl must be"),
        ({"reference": "a prompt"}, TypeError, "reference must be a list"),
        ({"reference": ["a prompt", " "]}, ValueError, r"reference\[1\]"),
        ({"reference": [[{"role": "assistant", "content": "a reply"}]]}, ValueError, "includes a user message"),
    ],
)
def test_rejects_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        RetentionCallback(**options)


@pytest.mark.slow
def test_ddp_and_fsdp_equal_one_process(tmp_path, monkeypatch):
    build_chat_model().save_pretrained(tmp_path / "model")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback
    with socket.create_server(("127.0.0.1", 0)) as server:
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    wait_for_success(start_python("-m", "torch.distributed.run", *options, "-m", retention_worker.__name__, tmp_path))
    expected = retention_worker.train_model(tmp_path, batch_size=4)
    for rank in range(2):
        for name, result in torch.load(tmp_path / f"{rank}.pt").items():
            assert result["is_sharded"] == (name == "fsdp")
            torch.testing.assert_close(result["weights"], expected["weights"])
            assert result["report"]["kl"] == pytest.approx(expected["report"]["kl"], rel=1e-3)
