"""Capture and projection under torch's reduced-precision settings for float32."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from avalanche_sparsegpm import Hard, Kronecker, ProjectionMemory, Ridge
from avalanche_sparsegpm.core import precision
from avalanche_sparsegpm.core.precision import disable_tf32, use_full_precision

BACKENDS = torch.backends
OPERATORS = (BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv, BACKENDS.mkldnn.rnn)
SETTINGS = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    "global": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    "cuda": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    "convolution": lambda: setattr(BACKENDS.mkldnn.conv, "fp32_precision", "bf16"),
}


@pytest.fixture(autouse=True)
def _restore_defaults():
    yield
    torch.set_float32_matmul_precision("highest")
    for operator in (BACKENDS, *OPERATORS):
        operator.fp32_precision = "none"
    BACKENDS.cudnn.allow_tf32 = True


def read_settings():
    try:
        flag = torch.get_float32_matmul_precision()
    except RuntimeError:  # only the newer API was used
        flag = None
    return [flag, *(operator.fp32_precision for operator in (*OPERATORS, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn))]


class PrecisionRecorder(TorchDispatchMode):
    """Records the precision settings under which each float32 matrix product runs."""

    def __init__(self):
        super().__init__()
        self.precisions = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__.rstrip("_").endswith("mm") and args[0].dtype == torch.float32:
            self.precisions |= {operator.fp32_precision for operator in OPERATORS}
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("rule", [Hard(1), Ridge(1), Kronecker(1)], ids=type)
@pytest.mark.parametrize("setting", SETTINGS)
def test_update_and_step_run_in_full_precision_and_restore_the_setting(setting, rule):
    model, memory = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)), ProjectionMemory(rule)
    optimizer = torch.optim.Adam(model.parameters())
    SETTINGS[setting]()
    expected = read_settings()
    with PrecisionRecorder() as recorder:
        memory.update(model, [torch.randn(4, 8)])
    with memory.protecting(model, optimizer):
        for _ in range(16):
            assert read_settings() == expected
            model(torch.randn(4, 8)).sum().backward()
            with recorder:
                optimizer.step()
    assert recorder.precisions == {"ieee"}
    assert read_settings() == expected


@pytest.mark.parametrize("setting", SETTINGS)
def test_both_apis_agree_inside_the_context_and_are_restored_after_an_error(setting):
    def read_flags_and_raise():
        with disable_tf32("cuda"):
            raise KeyError(read_settings(), BACKENDS.cuda.matmul.allow_tf32, BACKENDS.cudnn.allow_tf32)

    SETTINGS[setting]()
    expected = read_settings()
    with pytest.raises(KeyError) as error:
        read_flags_and_raise()
    assert error.value.args == (["highest", *["ieee"] * 6], False, False)
    assert read_settings() == expected


def test_operators_still_inherit_the_global_setting_afterwards():
    SETTINGS["global"]()
    with use_full_precision("cpu"):
        pass
    BACKENDS.fp32_precision = "ieee"
    assert {operator.fp32_precision for operator in OPERATORS} == {"ieee"}


def test_default_settings_are_not_written(monkeypatch):
    monkeypatch.setattr(precision, "_override_settings", lambda settings: pytest.fail("a setting was written"))
    with torch.autocast("cpu"), use_full_precision("cpu"):
        assert not torch.is_autocast_enabled("cpu")


def test_recurrent_capture_accepts_the_newer_api():
    class Recurrent(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    BACKENDS.fp32_precision = "ieee"
    memory = ProjectionMemory(Kronecker(1))
    memory.update(Recurrent(3, 4, batch_first=True), [torch.randn(2, 5, 3)])
    assert memory.states
    assert (BACKENDS.fp32_precision, BACKENDS.cudnn.enabled) == ("ieee", True)
