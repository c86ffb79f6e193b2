"""Paths of the files in tests/stored/, and writing them without ever replacing one."""

from pathlib import Path

import torch

from avalanche_sparsegpm.formats.versions import CHECKPOINT_VERSION

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "stored"
VERSIONS_SINCE_2 = range(2, CHECKPOINT_VERSION + 1)


def get_fixture_path(name, version=CHECKPOINT_VERSION):
    return FIXTURE_DIRECTORY / f"v{version}-{name}.pt"


def write_fixture(name, value, save=torch.save):
    if not (path := get_fixture_path(name)).exists():
        save(value, path)


def load_fixture(name, version, *, weights_only=True):
    return torch.load(get_fixture_path(name, version), weights_only=weights_only)
