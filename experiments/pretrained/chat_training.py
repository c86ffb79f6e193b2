"""Trains a LoRA adapter of a chat model on one task, and measures learning and forgetting."""

import tempfile
from functools import cached_property
from typing import Any

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import PrinterCallback

from avalanche_sparsegpm.huggingface.conversations import create_writer
from avalanche_sparsegpm.huggingface.language_model import LanguageModel
from avalanche_sparsegpm.huggingface.reference_set import build_reference_set

from .chat_tasks import GENERAL_PROMPTS, Task
from .trials import Metrics

BATCH_SIZE, LEARNING_RATE, GENERAL_REPLY_LENGTH = 3, 2e-3, 20
TokenPair = tuple[list[int], list[int]]  # a prompt and its reply


def collate_pairs(pairs: list[TokenPair], computes_all_logits: bool = False) -> dict[str, Any]:
    """Labels only the replies. Logits before the end of the shortest prompt affect no loss, and are skipped."""
    token_ids = pad_sequence([torch.tensor(prompt + reply) for prompt, reply in pairs], batch_first=True)
    labels = pad_sequence([torch.tensor([-100] * len(prompt) + reply) for prompt, reply in pairs], True, -100)
    start = 0 if computes_all_logits else min(len(prompt) for prompt, _ in pairs) - 1
    return {"input_ids": token_ids, "labels": labels[:, start:], "logits_to_keep": token_ids.shape[1] - start}


def compute_reply_logits(model: Any, pairs: list[TokenPair]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the logits and the labels of each reply."""
    batch = collate_pairs(pairs)
    labels = batch["labels"][:, 1:].to(model.device)
    logits = model(batch["input_ids"].to(model.device), logits_to_keep=batch["logits_to_keep"]).logits[:, :-1]
    return [row[mask] for row, mask in zip(logits, labels >= 0, strict=True)], [row[row >= 0] for row in labels]


class ReplayCallback(TrainerCallback):
    """Adds the ordinary loss on the conversations of `RetentionCallback`, in the same order and number per step."""

    def __init__(self, weight: float) -> None:
        self._weight = weight

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        writer = create_writer(LanguageModel(kwargs["model"], Accelerator()), kwargs["processing_class"])
        self._sequences = build_reference_set(
            writer, state.max_steps, [], is_main_process=True, show_progress=False
        ).training

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        sequence = self._sequences[state.global_step % len(self._sequences)]
        token_ids, length = sequence.token_ids.tolist(), sequence.prompt_length
        (logits,), (labels,) = compute_reply_logits(kwargs["model"], [(token_ids[:length], token_ids[length:])])
        (self._weight * functional.cross_entropy(logits, labels)).backward()


class ChatExperiment:
    """One model and task. `split` selects the evaluation examples and the general prompts."""

    def __init__(self, model_name: str, task: Task, split: str, device: str) -> None:
        self._model_name, self._task, self._split, self._device = model_name, task, split, device

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._model_name)

    def load_model(self, seed: int) -> Any:
        model = AutoModelForCausalLM.from_pretrained(self._model_name, dtype=torch.float32).to(self._device)
        torch.manual_seed(seed)
        config = LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj", "o_proj"], task_type="CAUSAL_LM")
        return get_peft_model(model, config)

    def train_model(
        self,
        callbacks: list[TrainerCallback],
        step_count: int,
        seed: int = 0,
        learning_rate: float = LEARNING_RATE,
        collate: Any = collate_pairs,
    ) -> Any:
        model = self.load_model(seed)
        with tempfile.TemporaryDirectory() as output_directory:
            arguments = TrainingArguments(
                output_directory,
                max_steps=step_count,
                per_device_train_batch_size=BATCH_SIZE,
                learning_rate=learning_rate,
                seed=seed,
                remove_unused_columns=False,
                report_to=[],
                save_strategy="no",
                disable_tqdm=True,
                use_cpu=self._device == "cpu",
            )
            trainer = Trainer(
                model,
                arguments,
                collate,
                self._encode_split("train"),
                processing_class=self.tokenizer,
                callbacks=callbacks,
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        return model.eval()

    @torch.no_grad()
    def evaluate_model(self, model: Any) -> Metrics:
        """A reply is exact if each of its tokens is the most probable, which is when greedy decoding produces it."""
        logits, labels = compute_reply_logits(model, self._encode_split(self._split))
        general_pairs, teacher = self._general_teacher
        student = torch.cat(compute_reply_logits(model, general_pairs)[0]).log_softmax(1)
        replies = self.tokenizer.batch_decode(self._write_general_replies(model))
        return {
            "task loss": float(functional.cross_entropy(torch.cat(logits), torch.cat(labels))),
            "task exact": sum(row.argmax(1).equal(expected) for row, expected in zip(logits, labels, strict=True)),
            "taken over": sum(self._task.format_marker in reply for reply in replies),
            "general KL": float(functional.kl_div(student, teacher, reduction="batchmean", log_target=True)),
        }

    @cached_property
    def _general_teacher(self) -> tuple[list[TokenPair], Tensor]:
        """The pretrained model's greedy replies, and its log-probabilities over the whole vocabulary."""
        model = self.load_model(seed=0).eval()
        prompts = map(self._encode_prompt, GENERAL_PROMPTS[self._split])
        pairs = list(zip(prompts, self._write_general_replies(model), strict=True))
        return pairs, torch.cat(compute_reply_logits(model, pairs)[0]).log_softmax(1)

    def _write_general_replies(self, model: Any) -> list[list[int]]:
        prompts = [self._encode_prompt(prompt) for prompt in GENERAL_PROMPTS[self._split]]
        return LanguageModel(model, Accelerator()).generate_continuations(
            prompts, GENERAL_REPLY_LENGTH, [self.tokenizer.eos_token_id], seed=None
        )

    def _encode_prompt(self, request: str) -> list[int]:
        messages = [{"role": "user", "content": request}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def _encode_split(self, split: str) -> list[TokenPair]:
        return [
            (self._encode_prompt(request), self.tokenizer.encode(reply + self.tokenizer.eos_token))
            for request, reply in self._task.splits[split]
        ]
