import socket

import pytest
import torch

from ..helpers import start_python, wait_for_success
from . import distributed_worker


@pytest.mark.slow
def test_two_ranks_have_identical_state_and_protect_both_shards(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    wait_for_success(start_python(*torchrun, "-m", distributed_worker.__name__, tmp_path))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for name in distributed_worker.CASES:
        torch.testing.assert_close(first[name]["shared"], second[name]["shared"], rtol=0, atol=0)
        assert first[name]["shared"]["counts"]["2"].sum() == 2 * 18 * 4  # k, samples on both ranks, epochs
    assert first["hard"]["shared"]["states"]["0.weight"][0]["rank"] == 18
    assert max(first["hard"]["drift"], second["hard"]["drift"]) < 1e-4
