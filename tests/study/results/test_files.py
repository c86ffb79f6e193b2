import json
import shutil

import pytest

from ..commands import invoke_cli, run_small_study


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    run_small_study("--methods", "naive", out=(output_directory := tmp_path_factory.mktemp("finished")))
    return output_directory


@pytest.mark.parametrize(
    ("pattern", "modify", "message"),
    [
        ("runs/*", lambda stored: stored | {"version": 99}, "version 99"),
        ("rows.json", lambda stored: stored | {"version": 99}, "Upgrade avalanche-sparsegpm"),
        ("rows.json", lambda stored: stored | {"rows": 3}, "rows: Input should be a valid list"),
        ("runs/*", lambda stored: {key: stored[key] for key in stored.keys() - {"latency_us"}}, "lacks latency_us"),
        ("runs/*", lambda stored: stored | {"accuracy": stored["accuracy"][:2]}, "matrix is incomplete"),
        ("runs/*", lambda stored: stored | {"accuracy": [[1], [1, None], [1, 1, 1]]}, "Task 1 was not evaluated"),
        ("runs/*", lambda stored: stored | {"accuracy": [[1], [1, 1], [1, 1, 101]]}, "outside the range 0 to 100"),
        ("runs/*", lambda stored: stored | {"run": None}, "run: Input should be"),
        ("runs/*", lambda stored: [stored], "not a saved state"),
    ],
)
def test_error_names_corrupt_or_newer_file(pattern, modify, message, finished_directory, tmp_path):
    (path,) = shutil.copytree(finished_directory, tmp_path / "out").glob(pattern)
    path.write_text(json.dumps(modify(json.loads(path.read_text()))))
    output = invoke_cli("report", tmp_path / "out", status=1)
    assert f"{path.name} cannot be read" in output
    assert message in output
