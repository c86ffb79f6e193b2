"""A stock Trainer and a protected Llama model, shared by the CPU and GPU tests."""

from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

from avalanche_sparsegpm import ProjectionMemory

from .families import build_family_model, make_batch, make_tokens

OLD = make_batch("llama", 0)
DATA = [{"input_ids": ids, "labels": ids} for task in (1, 2) for ids in make_tokens(task)]


def build_trainer(model, output_directory, callbacks, **options):
    defaults = {"max_steps": 12, "learning_rate": 3e-3, "per_device_train_batch_size": 2, "weight_decay": 0.1}
    common_options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments(output_directory, **defaults | common_options | options)
    return Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA, callbacks=callbacks)


def build_protected_llama(rule, lora=False):
    model, memory = build_family_model("llama"), ProjectionMemory(rule)
    model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear")) if lora else model
    memory.update(model, [OLD])
    return model, memory
