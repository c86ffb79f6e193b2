import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

from avalanche_sparsegpm import Hard, Kronecker, ProjectionMemory, ProjectionNotice, Ridge
from avalanche_sparsegpm.huggingface import ProjectionCallback
from tests.helpers import compute_relative_error, flatten_weights

from .families import build_family_model, compute_logits, make_batch, measure_logit_drift
from .trainers import OLD, build_protected_llama, build_trainer

pytestmark = pytest.mark.slow


class InterruptCallback(TrainerCallback):
    def on_optimizer_step(self, args, state, control, **_):
        if state.global_step == 7:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 2, "max_grad_norm": 0.1},
        {"bf16": True},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"optim": "adafactor"},
        {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_trainer_preserves_old_outputs(options, tmp_path):
    model, memory = build_protected_llama(Hard(1))
    reference_logits, trainer = (
        compute_logits(model, OLD),
        build_trainer(model, tmp_path, [ProjectionCallback(memory)], **options),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.8 * before
    inference_model = build_family_model("llama")  # the trainer leaves autocast on its own model
    inference_model.load_state_dict(model.state_dict())
    assert measure_logit_drift(inference_model, OLD, reference_logits) < 1e-4
    assert not memory.in_progress
    memory.update(model, [make_batch("llama", 1)])


def test_old_outputs_drift_without_callback(tmp_path):
    reference_logits = compute_logits(model := build_family_model("llama"), OLD)
    build_trainer(model, tmp_path, []).train()
    assert measure_logit_drift(model, OLD, reference_logits) > 0.1


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("rule", [Hard(0.9), Ridge(3), Kronecker(30)], ids=lambda rule: type(rule).__name__)
def test_resumed_run_matches_uninterrupted_run(rule, lora, tmp_path):
    save_options = {"save_strategy": "steps", "save_steps": 5}
    reference_model, memory = build_protected_llama(rule, lora)
    build_trainer(reference_model, tmp_path / "whole", [ProjectionCallback(memory)], **save_options).train()
    interrupted_model, memory = build_protected_llama(rule, lora)
    with pytest.raises(KeyboardInterrupt):
        build_trainer(
            interrupted_model, tmp_path / "broken", [ProjectionCallback(memory), InterruptCallback()], **save_options
        ).train()
    for model, resumed_memory in [
        (interrupted_model, memory),
        (build_protected_llama(rule, lora)[0], ProjectionMemory(rule)),
    ]:
        resumed_trainer = build_trainer(
            model, tmp_path / "broken", [ProjectionCallback(resumed_memory)], **save_options
        )
        resumed_trainer.train(resume_from_checkpoint=str(tmp_path / "broken" / "checkpoint-5"))
        assert compute_relative_error(flatten_weights(model), flatten_weights(reference_model)) < 1e-5


def test_resume_rejects_checkpoint_without_projection_state(tmp_path):
    model, memory = build_protected_llama(Hard(1))
    build_trainer(model, tmp_path, [], save_strategy="steps", save_steps=2, max_steps=2).train()
    with pytest.raises(FileNotFoundError, match=r"projection\.pt"):
        build_trainer(model, tmp_path, [ProjectionCallback(memory)]).train(resume_from_checkpoint=True)


def test_interrupted_training_preserves_outputs_and_releases_memory(tmp_path):
    model, memory = build_protected_llama(Hard(1))
    reference_logits = compute_logits(model, OLD)
    with pytest.raises(KeyboardInterrupt):
        build_trainer(model, tmp_path, [ProjectionCallback(memory), InterruptCallback()]).train()
    with memory.protecting(model, torch.optim.SGD(model.parameters(), 0.1)):
        assert measure_logit_drift(model, OLD, reference_logits) < 1e-4


def test_callback_rejects_rule_argument():
    with pytest.raises(TypeError, match="Expected a ProjectionMemory"):
        ProjectionCallback(Hard(1))


@pytest.mark.parametrize("variable", ["ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"])
def test_sharding_configured_by_accelerate_is_rejected(variable, tmp_path, monkeypatch):
    model, memory = build_protected_llama(Hard(1))
    trainer = build_trainer(model, tmp_path, [ProjectionCallback(memory)])
    monkeypatch.setenv(variable, "true")  # as `accelerate launch` does
    with pytest.raises(ValueError, match="DeepSpeed, FSDP"):
        trainer.train()
    assert not memory.in_progress


def build_model_init_trainer(model_init, output_directory, memory):
    trainer = build_trainer(model_init(), output_directory, [ProjectionCallback(memory)], max_steps=3)
    trainer.model_init = model_init
    return trainer


def test_model_init_repeats_run_and_accepts_last_model(tmp_path):
    pretrained, memory = build_protected_llama(Hard(1))
    trainer = build_model_init_trainer(lambda: copy.deepcopy(pretrained), tmp_path, memory)
    trainer.train()
    expected = flatten_weights(trainer.model)
    for repeated in (trainer, build_model_init_trainer(trainer.model_init, tmp_path, memory)):
        repeated.train()
        assert torch.equal(flatten_weights(repeated.model), expected)
    assert measure_logit_drift(repeated.model, OLD, compute_logits(pretrained, OLD)) < 1e-4
    memory.update(repeated.model, [make_batch("llama", 1)])
    with pytest.raises(ValueError, match="not the model that the memory protects"):
        trainer.train()
    assert memory.experiences == 2


def test_model_init_may_change_adapter_between_runs(tmp_path):
    pretrained, memory = build_protected_llama(Hard(1))

    def create_lora_init(rank, target):
        return lambda: get_peft_model(copy.deepcopy(pretrained), LoraConfig(r=rank, target_modules=target))

    for rank, target in [(2, "all-linear"), (4, ["v_proj"]), (3, "all-linear")]:
        trainer = build_model_init_trainer(create_lora_init(rank, target), tmp_path, memory)
        trainer.train()
        assert any(parameter.any() for name, parameter in trainer.model.named_parameters() if "lora_B" in name)
        assert measure_logit_drift(trainer.model, OLD, compute_logits(pretrained, OLD)) < 1e-4


def test_model_init_keeps_memory_loaded_between_runs(tmp_path):
    pretrained, memory = build_protected_llama(Hard(1))
    trainer = build_model_init_trainer(lambda: copy.deepcopy(pretrained), tmp_path, memory)
    trainer.train()
    other_memory, other_batch = ProjectionMemory(Hard(1)), make_batch("llama", 3)
    other_memory.update(pretrained, [other_batch])
    memory.load_state_dict(other_memory.state_dict())
    trainer.train()
    assert measure_logit_drift(trainer.model, other_batch, compute_logits(pretrained, other_batch)) < 1e-4


@pytest.mark.parametrize("lora", [False, True])
def test_saving_and_evaluating_change_no_weight(lora, tmp_path):
    weights = []
    for options in ({}, {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 1}):
        model, memory = build_protected_llama(Kronecker(30), lora)
        build_trainer(model, tmp_path, [ProjectionCallback(memory)], max_steps=4, **options).train()
        weights.append(flatten_weights(model))
    assert torch.equal(*weights)


def test_trainer_reports_task_that_protection_blocks(tmp_path):
    model, memory = build_family_model("llama"), ProjectionMemory(Ridge(1e9))
    memory.update(model, [{"input_ids": torch.randint(60, (64, 8), generator=torch.Generator().manual_seed(0))}])
    trainer = build_trainer(model, tmp_path, [ProjectionCallback(memory)], max_steps=32, per_device_train_batch_size=4)
    with pytest.warns(ProjectionNotice, match="has not learned .* training loss was"):
        trainer.train()
