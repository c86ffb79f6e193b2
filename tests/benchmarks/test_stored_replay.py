"""A replay buffer in a version-1 checkpoint references a benchmark's sample store, which must load again."""

from pathlib import Path

import pytest
import torch
from avalanche.checkpointing import maybe_load_checkpoint

from ..helpers import compute_relative_error
from .sources import STREAMS, make_replay_strategy, train_and_get_weights, write_sources

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    write_sources(directory / "data")
    return directory


@pytest.mark.parametrize("stream", STREAMS)
def test_version1_replay_checkpoint_resumes_to_stored_weights(stream, sources, monkeypatch):
    monkeypatch.chdir(sources)  # the checkpoints store the relative path ./data
    resumed, completed_count = maybe_load_checkpoint(
        make_replay_strategy(), FIXTURE_DIRECTORY / f"v1-replay-{stream}.pt"
    )
    assert completed_count == 1
    expected = torch.load(FIXTURE_DIRECTORY / "v1-replay-continued.pt", weights_only=True)[stream]
    assert compute_relative_error(train_and_get_weights(resumed, stream, 1), expected) < 1e-5
