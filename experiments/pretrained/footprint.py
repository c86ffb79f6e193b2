"""The peak memory and the stored size of one memory update on ViT-B/16, with one subprocess per rule.

python -m experiments.pretrained.footprint --data-root DOGS

The peak is the maximum resident set size during the update, minus that with only the model and images loaded.
"""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import psutil
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

import avalanche_sparsegpm as sg
from avalanche_sparsegpm.core.tracing.forward_pass import iterate_tensors

from .trials import Metrics, TrialCache, add_common_options

MODEL, IMAGE_COUNT = "google/vit-base-patch16-224", 64
RULES = {
    "Hard(0.95)": lambda: sg.Hard(0.95),
    "Scaled(0.95, 10)": lambda: sg.Scaled(0.95, 10),
    "Ridge(1)": lambda: sg.Ridge(1),
    "Retention()": lambda: sg.Retention(),
}


def measure_footprint(rule: str, data_root: Path, device: str) -> Metrics:
    model = AutoModelForImageClassification.from_pretrained(MODEL).to(device)
    files = sorted(data_root.glob("train/*/*"))
    images = [Image.open(file).convert("RGB") for file in files[:: len(files) // IMAGE_COUNT][:IMAGE_COUNT]]
    batch = AutoImageProcessor.from_pretrained(MODEL)(images, return_tensors="pt")
    with torch.no_grad():
        model(batch["pixel_values"][:1].to(device))  # pages in memory-mapped weights before the baseline
    baseline_rss, memory = psutil.Process().memory_info().rss, sg.ProjectionMemory(RULES[rule]())
    memory.update(model, [batch])
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline_rss
    return {
        "peak": peak,
        "stored": sum(tensor.nbytes for tensor in iterate_tensors(memory.state_dict())),
        "model": sum(parameter.nbytes for parameter in model.parameters()),
        "forecast": memory.forecast_size(model, batch)[1].peak,
    }


@click.command(help=__doc__)
@click.option("--data-root", required=True, type=Path, help="Images in ImageNet's directory layout.")
@add_common_options
def main(data_root: Path, device: str, out: Path) -> None:
    def measure_in_subprocess(rule: str) -> Metrics:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(measure_footprint, rule, data_root, device).result()

    trials = TrialCache(out / "pretrained-footprint.json")
    metrics_by_rule = {rule: trials.run_trial(rule, lambda rule=rule: measure_in_subprocess(rule)) for rule in RULES}
    trials.write_table(
        [
            {
                "Rule": rule,
                "Peak above the model (GB)": f"{metrics['peak'] / 1e9:.2f}",
                "Forecast (GB)": f"{metrics['forecast'] / 1e9:.2f}",
                "Stored (MB)": f"{metrics['stored'] / 1e6:.0f}",
                "Stored, as a share of the model": f"{metrics['stored'] / metrics['model']:.2f}",
            }
            for rule, metrics in metrics_by_rule.items()
        ]
    )


if __name__ == "__main__":
    main()
