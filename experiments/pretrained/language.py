"""distilgpt2 learns Python source under a stock Trainer. Forgetting is the increase in its loss on Wikipedia text.

python -m experiments.pretrained.language --data-root WIKITEXT_2 --perl-root /usr/share/perl/5.36.0

The new text is Python's own standard library, split by file. Perl's standard library is text that is far from both.
Each baseline selects the learning rate with the lowest validation loss on the new text. Protection uses only
model-generated text.
"""

import random
import re
import sysconfig
import tempfile
from functools import cache, partial
from pathlib import Path

import click
import torch
from matplotlib.figure import Figure
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, default_data_collator

import avalanche_sparsegpm as sg
from avalanche_sparsegpm.huggingface import ProjectionCallback, RetentionCallback, own_samples

from .trials import Metrics, TrialCache, add_common_options

MODEL = "distilbert/distilgpt2"
STEP_COUNT, BATCH_SIZE, SEQUENCE_LENGTH, EVALUATION_SEQUENCE_COUNT = 60, 4, 64, 48
_PERL_DOCUMENTATION = re.compile(r"^=\w.*?(^=cut|\Z)", re.DOTALL | re.MULTILINE)
LEARNING_RATES = {
    "Full fine-tuning": (1e-4, 3e-4, 1e-3),
    "LoRA, rank 16": (1e-3, 3e-3, 1e-2),
    "RetentionCallback()": (1e-4,),
    "Retention()": (3e-4,),
}


def sample_sequences(texts: list[str], count: int) -> Tensor:
    """Samples `count` token sequences at random offsets in `texts`."""
    tokenizer, rng = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    long_texts = [text for text in texts if len(text) > 2000]
    offsets = [(text := rng.choice(long_texts), rng.randrange(len(text) - 1000)) for _ in range(count)]
    return torch.tensor(
        [tokenizer(text[start : start + 1000]).input_ids[1 : SEQUENCE_LENGTH + 1] for text, start in offsets]
    )


def load_texts(wikitext: Path, perl_root: Path) -> dict[str, Tensor]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code = [file.read_text(encoding="utf-8") for file in files]
    perl_code = [file.read_text(encoding="utf-8", errors="replace") for file in sorted(perl_root.glob("*.pm"))]
    return {
        "far test": sample_sequences(
            [_PERL_DOCUMENTATION.sub("", text) for text in perl_code], EVALUATION_SEQUENCE_COUNT
        ),
        "train": sample_sequences([text for index, text in enumerate(code) if index % 5 > 1], STEP_COUNT * BATCH_SIZE),
        "new validation": sample_sequences(code[0::5], EVALUATION_SEQUENCE_COUNT),
        "new test": sample_sequences(code[1::5], EVALUATION_SEQUENCE_COUNT),
        "old test": sample_sequences([(wikitext / "test.txt").read_text(encoding="utf-8")], EVALUATION_SEQUENCE_COUNT),
    }


@torch.no_grad()
def compute_losses(model: nn.Module, texts: dict[str, Tensor], device: str) -> Metrics:
    def compute_mean_loss(sequences: Tensor) -> float:
        batches = sequences.to(device).split(8)
        return float(torch.stack([model.eval()(input_ids=ids, labels=ids).loss for ids in batches]).mean())

    return {name: compute_mean_loss(sequences) for name, sequences in texts.items() if name != "train"}


def load_pretrained_model(device: str, lora: bool = False) -> nn.Module:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=True, task_type="CAUSAL_LM")
    return get_peft_model(model, config) if lora else model


@cache
def compute_memory_state(device: str) -> dict[str, object]:
    model, memory = load_pretrained_model(device), sg.ProjectionMemory(sg.Retention())
    memory.update(model, own_samples(model))
    return memory.state_dict()


def train_and_evaluate(method: str, texts: dict[str, Tensor], device: str, learning_rate: float) -> Metrics:
    model, callbacks = load_pretrained_model(device, "LoRA" in method), []
    if "RetentionCallback()" in method:
        callbacks.append(retention := RetentionCallback())
    if "Retention()" in method:
        memory = sg.ProjectionMemory(sg.Retention())
        memory.load_state_dict(compute_memory_state(device))
        callbacks.append(ProjectionCallback(memory))
    with tempfile.TemporaryDirectory() as output_directory:
        common_options = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": device == "cpu"}
        arguments = TrainingArguments(
            output_directory,
            max_steps=STEP_COUNT,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=learning_rate,
            **common_options,
        )
        data = [{"input_ids": ids, "labels": ids} for ids in texts["train"]]
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        Trainer(model, arguments, default_data_collator, data, processing_class=tokenizer, callbacks=callbacks).train()
    held_out = {"held-out KL": retention.report.kl} if "RetentionCallback()" in method else {}
    return compute_losses(model, texts, device) | held_out


def draw_trade_off(trials: dict[str, Metrics]) -> Figure:
    """Plots each trial's loss on the new text against its loss increase on the old text."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for method, marker in zip(LEARNING_RATES, "osD^", strict=True):
        method_trials = [trials[f"{method} at {learning_rate:g}"] for learning_rate in LEARNING_RATES[method]]
        loss_increases = [trial["old test"] - trials["pretrained"]["old test"] for trial in method_trials]
        axes.plot(loss_increases, [trial["new test"] for trial in method_trials], marker=marker, label=method)
    axes.set_xscale("symlog", linthresh=0.1)  # keeps diverged trials from compressing the axis
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(0, color="grey", linewidth=0.5)
    axes.set(xlabel="Rise in loss on Wikipedia text (nats)", ylabel="Loss on Python source (nats)")
    axes.set_title("One point for each learning rate. Lower left is better.", fontsize="medium")
    axes.legend()
    return figure


@click.command(help=__doc__)
@click.option("--data-root", required=True, type=Path, help="A directory with WikiText-2's test.txt.")
@click.option("--perl-root", required=True, type=Path, help="A directory with Perl modules (*.pm).")
@add_common_options
def main(data_root: Path, perl_root: Path, device: str, out: Path) -> None:
    texts, trials = load_texts(data_root, perl_root), TrialCache(out / "pretrained-language.json")
    baseline = trials.run_trial("pretrained", lambda: compute_losses(load_pretrained_model(device), texts, device))
    best_trials = {"Before fine-tuning": ("", baseline)}
    for method, learning_rates in LEARNING_RATES.items():
        measure = partial(train_and_evaluate, method, texts, device)
        learning_rate, metrics = trials.select_learning_rate(
            method, learning_rates, measure, lambda metrics: -metrics["new validation"]
        )
        best_trials[method] = (f"{learning_rate:g}", metrics)
    trials.write_table(
        [
            {
                "Method": method,
                "Learning rate": learning_rate,
                "Loss on Python source": f"{metrics['new test']:.3f}",
                "Rise in loss on Wikipedia text": f"{metrics['old test'] - baseline['old test']:+.3f}",
                "Rise in loss on Perl source": (
                    f"{metrics['far test'] - baseline['far test']:+.3f}" if "far test" in metrics else "not measured"
                ),
            }
            for method, (learning_rate, metrics) in best_trials.items()
        ]
    )


if __name__ == "__main__":
    main()
