"""Times every feature against its baseline. Run nothing else on the machine meanwhile."""

import os
import sys
import warnings
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import median

import click
import torch

from ..record import RESULTS, describe_hardware
from .tables import TABLES, record_measurement

_AVX2_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


@click.command(help=__doc__)
@click.option("--mnist", required=True, type=Path, help="The directory that contains MNIST/raw/.")
@click.option("--dogs", required=True, type=Path, help="ImageNet or Stanford Dogs, as for superdog40.")
@click.option("--avx512/--no-avx512", default=True, help="Whether torch, MKL, oneDNN and numpy may use AVX-512.")
@click.option("--only", multiple=True, help=f"A table ({', '.join(TABLES)}), or a pattern such as 'runs/*AlexNet*'.")
@click.option("--scale", default=1.0, help="Multiplies the amount of data, for a smoke test. Use it with --out.")
@click.option("--rounds", "job_round_count", type=click.IntRange(1), default=2, help="Repetitions of a whole job.")
@click.option("--device", default="cpu")
@click.option("--out", type=Path, default=RESULTS / "speed", help="Each row is saved here as soon as it is measured.")
def main(
    mnist: Path,
    dogs: Path,
    avx512: bool,
    only: tuple[str, ...],
    scale: float,
    job_round_count: int,
    device: str,
    out: Path,
) -> None:
    if not avx512 and not _AVX2_ENVIRONMENT.items() <= os.environ.items():  # the libraries read these at import time
        os.execve(sys.executable, sys.orig_argv, os.environ | _AVX2_ENVIRONMENT)
    from avalanche_sparsegpm.study.report.tables import render_text

    from . import commands, inference, interfaces, jobs, steps
    from .harness import Harness

    warnings.simplefilter("ignore")
    rows = {**steps.ROWS, **inference.ROWS, **jobs.ROWS, **commands.ROWS, **interfaces.ROWS}
    rows |= {} if device == "cpu" else steps.GPU_ROWS
    selected_rows = [
        name for name in rows if any(fnmatchcase(name, p) or name.startswith(f"{p}/") for p in only or "*")
    ]
    if not selected_rows:
        raise click.UsageError("--only matches none of these rows:\n" + "\n".join(rows))
    harness, tables = Harness(mnist, dogs, device, scale, job_round_count), {}
    hardware = describe_hardware(device)
    if device == "cpu":
        hardware += f", {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    for name in selected_rows:
        table, _, label = name.partition("/")
        start, measurement = harness.read_clock(), rows[name](harness)
        tables[table] = record_measurement(out / f"{table}.json", label, hardware, measurement)
        click.echo(f"{name}: {median(measurement.seconds):.3g} s ({harness.read_clock() - start:.0f} s)", err=True)
    click.echo("\n\n".join(map(render_text, tables.values())))


if __name__ == "__main__":
    main()
