import pytest
import torch

from avalanche_sparsegpm import save_checkpoint

from ..helpers import build_mlp, build_strategy


@pytest.mark.parametrize("is_traced", [False, True])
def test_torchscript_module_is_rejected_by_name(is_traced, tmp_path):
    model, path = build_mlp(), tmp_path / "run.pt"
    model[0] = torch.jit.trace(model[0], torch.zeros(1, 24)) if is_traced else torch.jit.script(model[0])
    path.write_bytes(b"previous checkpoint")
    with pytest.raises(ValueError, match=r"scripted or traced modules: 'model\.0'"):
        save_checkpoint(build_strategy(model, []), path)
    assert path.read_bytes() == b"previous checkpoint"
