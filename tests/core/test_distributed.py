from types import SimpleNamespace

import torch
from torch import nn

from avalanche_sparsegpm.core import distributed
from avalanche_sparsegpm.core.tracing.forward_pass import iterate_tensors


def test_broadcast_object_sends_tensors_outside_the_pickle(monkeypatch):
    value = {"layer": [{"basis": torch.randn(3, 4).T, "rank": torch.tensor(2)}], "name": "fc"}
    messages, results = [], []
    sender = SimpleNamespace(
        broadcast_object_list=lambda objects, **options: messages.append(objects[0]),
        broadcast=lambda tensor, **options: messages.append(tensor),
    )
    receiver = SimpleNamespace(
        broadcast_object_list=lambda objects, **options: objects.__setitem__(0, messages[0]),
        broadcast=lambda tensor, **options: tensor.flatten().copy_(messages.pop(1).view(-1)),
    )
    for rank, backend in enumerate([sender, receiver]):
        monkeypatch.setattr(distributed, "dist", backend)
        group = distributed.DistributedGroup(nn.Identity())
        group.world_size, group.rank = 2, rank
        results.append(group.broadcast_object(None if rank else value))
    assert [tensor.is_meta for tensor in iterate_tensors(messages)] == [True, True]
    for result in results:
        assert result["name"] == "fc"
        torch.testing.assert_close(result["layer"], value["layer"], rtol=0, atol=0)
