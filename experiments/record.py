"""Reads and writes the result files of the experiment scripts."""

import json
import os
import platform
from pathlib import Path
from typing import Any

import torch

from avalanche_sparsegpm.atomic_write import write_text_atomically
from avalanche_sparsegpm.formats import versions

RESULTS = Path(__file__).with_name("results")
_FORMAT = "sparsegpm table"


def describe_hardware(device: str = "cpu") -> str:
    if device != "cpu":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.processor())
    return f"{name}, {os.cpu_count()} cores, torch {torch.__version__}"


def save_table(path: Path, rows: list[dict[str, str]], **details: Any) -> None:
    content = {**versions.create_header(_FORMAT), **details, "rows": rows}
    write_text_atomically(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def load_table(path: Path) -> dict[str, Any]:
    return versions.read_versioned_state(json.loads(path.read_bytes()), _FORMAT, ["rows"])
