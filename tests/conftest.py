import numpy as np
import pytest
import torch
from PIL import Image

from .helpers import write_mnist


@pytest.fixture(autouse=True)
def _seed_and_isolate(monkeypatch, tmp_path_factory):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the models are tiny, and tests run in parallel
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("SPARSEGPM_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def mnist_root(tmp_path_factory):
    return write_mnist(tmp_path_factory.mktemp("mnist"))


@pytest.fixture(scope="session")
def photos():
    """Returns a function that writes random images into one directory per class."""

    def write_images(directory, classes, count, size=32):
        rng = np.random.default_rng(len(directory.name))
        for name in classes:
            (directory / name).mkdir(parents=True)
            for index in range(count):
                Image.fromarray(rng.integers(0, 256, (size, size, 3), np.uint8)).save(directory / name / f"{index}.png")

    return write_images
