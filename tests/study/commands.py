"""Runs the CLI in this process on a minimal study, and reads its output files."""

import csv
import json
import time

from click.testing import CliRunner

from avalanche_sparsegpm.cli import main

SMALL_STUDY_ARGUMENTS = [
    *("swiss-roll", "--experiences", "3", "--epochs", "2", "--set", "k=4"),
    *("--set", "model_options={sizes: [2, 16, 16, 2]}"),
    *("--set", "benchmark_options={train_size: 96, test_size: 64}"),
]
STUDY_HEADER = "benchmark: swiss-roll\nexperiences: 2\nepochs: 2\nbenchmark_options: {train_size: 32, test_size: 64}\n"
TINY_MODEL = "model_options: {sizes: [2, 8, 2]}\nk: 4\n"


def invoke_cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def run_small_study(*arguments, out, status=0):
    return invoke_cli("run", *SMALL_STUDY_ARGUMENTS, *arguments, "--out", out, status=status)


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")


def run_study_file(directory, text, *arguments, out="out", command="run", status=0):
    write_files(directory, {"study.yaml": text})
    return invoke_cli(command, directory / "study.yaml", *arguments, "--out", directory / out, status=status)


def read_results(output_directory):
    return [json.loads(path.read_text()) for path in sorted((output_directory / "runs").glob("*.json"))]


def read_statuses(output_directory):
    return [result["status"] for result in read_results(output_directory)]


def read_scores(output_directory):
    return {(result["group"], result["run"]["seed"]): result["accuracy"] for result in read_results(output_directory)}


def read_table(output_directory):
    return list(csv.DictReader((output_directory / "table.csv").read_text(encoding="utf-8").splitlines()))


def wait_until_midway(output_directory, process, run_count=1):
    def is_midway():
        try:
            return (
                sum(int(path.read_text()) >= 3 for path in output_directory.glob("unfinished/*/progress")) >= run_count
            )
        except FileNotFoundError:  # a run has just ended
            return False

    deadline = time.monotonic() + 200
    while not is_midway():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)
