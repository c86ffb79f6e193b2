"""A chat model learns a task with and without RetentionCallback. Forgetting is measured on 16 general prompts.

python -m experiments.pretrained.chat --data-root CLINC150 [PART]...

The model trains a LoRA adapter of rank 16 on q, v and o, with AdamW at 2e-3, linear decay and three examples a step.
PART is banking, signatures, second-model, baselines or time. Without one, all run. Finished trials are not repeated.
"""

import time
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import click
from matplotlib.figure import Figure
from peft.helpers import rescale_adapter_scale

from avalanche_sparsegpm.huggingface import RetentionCallback

from ..record import describe_hardware, save_table
from .chat_tasks import load_banking_task, load_signature_task
from .chat_training import LEARNING_RATE, ChatExperiment, ReplayCallback, collate_pairs
from .trials import Metrics, TrialCache, add_common_options

MODEL, SECOND_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM-135M-Instruct"
STEP_COUNT, TIMED_STEP_COUNT = 64, 32
UNPROTECTED, PROTECTED = "No protection", "RetentionCallback()"
SEEDS = {"banking": (0, 1, 2), "signatures": (0,), "second-model": (0,)}
TITLES = {"banking": "SmolLM2, banking", "signatures": "SmolLM2, signatures", "second-model": "SmolLM, banking"}
BASELINE_SETTINGS = {
    "LoRA alone, learning rate": (2e-3, 5e-4),
    "Weight averaging, adapter scale": (0.75, 0.5, 0.25),
    "Same conversations under cross-entropy, weight": (1.0,),
}


def format_trial_name(part: str, method: str, seed: int) -> str:
    return f"{part}: {method}, seed {seed}"


def format_baseline_name(method: str, setting: float) -> str:
    """LoRA alone at the protocol's learning rate is the unprotected trial."""
    is_unprotected = method.startswith("LoRA") and setting == LEARNING_RATE
    return format_trial_name("banking", UNPROTECTED if is_unprotected else f"{method} {setting:g}", 0)


def run_part(part: str, experiment: ChatExperiment, trials: TrialCache) -> None:
    @cache
    def train_model(method: str, seed: int) -> tuple[Any, Any]:
        callback = RetentionCallback() if method == PROTECTED else RetentionCallback(max_kl=None)
        return experiment.train_model([callback], STEP_COUNT, seed), callback.report

    def measure_method(method: str, seed: int) -> Metrics:
        model, report = train_model(method, seed)
        held_out = {"held-out KL": report.kl, "first-token KL": report.first_token_kl, "weight": report.weight}
        return experiment.evaluate_model(model) | held_out

    def measure_average(scale: float) -> Metrics:
        model, _ = train_model(UNPROTECTED, 0)
        with rescale_adapter_scale(model, scale):
            return experiment.evaluate_model(model)

    for seed in SEEDS[part]:
        for method in (PROTECTED, UNPROTECTED) if part == "banking" else (PROTECTED,):
            trials.run_trial(format_trial_name(part, method, seed), partial(measure_method, method, seed))
        if (part, seed) == ("banking", 0):  # reuses the unprotected model
            method, scales = list(BASELINE_SETTINGS.items())[1]
            for scale in scales:
                trials.run_trial(format_baseline_name(method, scale), partial(measure_average, scale))
        train_model.cache_clear()


def run_baselines(experiment: ChatExperiment, trials: TrialCache) -> None:
    def measure_learning_rate(learning_rate: float) -> Metrics:
        return experiment.evaluate_model(experiment.train_model([], STEP_COUNT, learning_rate=learning_rate))

    def measure_replay(weight: float) -> Metrics:
        return experiment.evaluate_model(experiment.train_model([ReplayCallback(weight)], STEP_COUNT))

    lora, _, replay = BASELINE_SETTINGS
    for method, measure in {replay: measure_replay, lora: measure_learning_rate}.items():
        for setting in BASELINE_SETTINGS[method]:
            trials.run_trial(format_baseline_name(method, setting), partial(measure, setting))


class InterleavedTimer(RetentionCallback):
    """Protects every second step, and sums the process CPU time of each kind of step and of the final report."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = defaultdict(float)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start_time = time.process_time()
        if state.global_step % 2:
            super().on_step_begin(args, state, control, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step > 2:  # the first steps allocate memory
            self.seconds[UNPROTECTED if state.global_step % 2 else PROTECTED] += time.process_time() - self._start_time
        self._start_time = time.process_time()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.seconds["report"] = time.process_time() - self._start_time


def measure_time(experiment: ChatExperiment) -> list[dict[str, str]]:
    """The task's batches compute all logits, as a stock Trainer does."""
    timer = InterleavedTimer()
    experiment.train_model([timer], 2 + TIMED_STEP_COUNT, collate=partial(collate_pairs, computes_all_logits=True))
    plain, protected = (timer.seconds[method] / (TIMED_STEP_COUNT / 2) for method in (UNPROTECTED, PROTECTED))
    ratios = {
        "One step": protected / plain,
        f"{STEP_COUNT} steps and the final report": (protected + timer.seconds["report"] / STEP_COUNT) / plain,
    }
    return [{"Work": work, "Added process CPU time": f"{ratio - 1:+.0%}"} for work, ratio in ratios.items()]


_COLUMNS = {
    "task exact": ("Task exact, of 40", "d"),
    "task loss": ("Task loss", ".3f"),
    "taken over": ("General replies taken over, of 16", "d"),
    "general KL": ("KL on general replies", ".3f"),
}


def format_metrics(runs: list[Metrics], columns: dict[str, tuple[str, str]]) -> dict[str, str]:
    return {title: " / ".join(format(run[key], spec) for run in runs) for key, (title, spec) in columns.items()}


def build_protocol_table(trials: dict[str, Metrics]) -> list[dict[str, str]]:
    columns, rows = _COLUMNS | {"held-out KL": ("Held-out KL", ".3f")}, []
    for part, seeds in SEEDS.items():
        for method in (UNPROTECTED, PROTECTED):
            if runs := [trials[name] for seed in seeds if (name := format_trial_name(part, method, seed)) in trials]:
                rows.append({"Model and task": TITLES[part], "Method": method} | format_metrics(runs, columns))
    return rows


def build_baseline_table(trials: dict[str, Metrics]) -> list[dict[str, str]]:
    names = {PROTECTED: format_trial_name("banking", PROTECTED, 0)} | {
        f"{method} {setting:g}": format_baseline_name(method, setting)
        for method, settings in BASELINE_SETTINGS.items()
        for setting in settings
    }
    return [
        {"Method": title} | format_metrics([trials[name]], _COLUMNS) for title, name in names.items() if name in trials
    ]


def draw_chat_trade_off(trials: dict[str, Metrics]) -> Figure:
    """Plots the task loss of each banking trial against its KL divergence on general replies."""
    series = {f"{PROTECTED}, three seeds": [format_trial_name("banking", PROTECTED, seed) for seed in SEEDS["banking"]]}
    for method, settings in BASELINE_SETTINGS.items():
        label = f"{method} {', '.join(f'{setting:g}' for setting in settings)}"
        series[label] = [format_baseline_name(method, setting) for setting in settings]
    figure = Figure(figsize=(6.4, 4.8), layout="constrained")
    axes = figure.subplots()
    for (label, names), style in zip(series.items(), ("o", "s-", "D-", "^-"), strict=True):
        runs = [trials[name] for name in names if name in trials]
        axes.loglog([run["general KL"] for run in runs], [run["task loss"] for run in runs], style, label=label)
    axes.set(xlabel="Forgetting: KL on general replies (nats per token)", ylabel="Task loss (nats per token)")
    axes.set_title("SmolLM2-135M-Instruct learns banking intents. Lower left is better.", fontsize="medium")
    figure.legend(loc="outside lower center")
    return figure


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice([*SEEDS, "baselines", "time"]))
@click.option("--data-root", required=True, type=Path, help="A directory with CLINC150's JSON files.")
@add_common_options
def main(parts: tuple[str, ...], data_root: Path, device: str, out: Path) -> None:
    trials, banking_task = TrialCache(out / "pretrained-chat.json"), load_banking_task(data_root)
    experiments = {
        "banking": ChatExperiment(MODEL, banking_task, "test", device),
        "signatures": ChatExperiment(MODEL, load_signature_task(), "test", device),
        "second-model": ChatExperiment(SECOND_MODEL, banking_task, "test", device),
    }
    for part in parts or (*SEEDS, "baselines", "time"):
        if part == "time":
            rows = measure_time(experiments["banking"])
            save_table(out / "pretrained-chat-time.json", rows, hardware=describe_hardware(device))
        elif part == "baselines":
            run_baselines(experiments["banking"], trials)
        else:
            run_part(part, experiments[part], trials)
        trials.write_table(build_protocol_table(trials.metrics))
        save_table(out / "pretrained-chat-baselines.json", build_baseline_table(trials.metrics))


if __name__ == "__main__":
    main()
