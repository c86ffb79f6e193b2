"""The floating-point precision of the library's arithmetic."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

_REDUCED_PRECISIONS = ("tf32", "bf16")


class _PrecisionSettings(NamedTuple):
    """Objects with an `fp32_precision` attribute, and the flag of torch's older API that must agree with them."""

    operators: tuple[Any, ...]
    get_flag: Callable[[], Any]
    set_flag: Callable[[Any], None]
    full_precision_flag: Any


_backends: Any = torch.backends
_MATMUL_SETTINGS = _PrecisionSettings(
    (_backends.cuda.matmul, _backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
    torch.get_float32_matmul_precision,
    torch.set_float32_matmul_precision,
    "highest",
)
_CUDNN_SETTINGS = _PrecisionSettings(
    (_backends.cudnn.conv, _backends.cudnn.rnn),
    partial(getattr, _backends.cudnn, "allow_tf32"),
    partial(setattr, _backends.cudnn, "allow_tf32"),
    False,
)


def convert_to_float64(tensor: Tensor) -> Tensor:
    """Converts `tensor` to float64. MPS has no float64, so an MPS tensor moves to the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def get_working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _restore_precision(operator: Any, precision: str) -> None:
    operator.fp32_precision = "none"  # inherits from `torch.backends.fp32_precision`
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision


@contextmanager
def _override_settings(settings: _PrecisionSettings) -> Iterator[None]:
    with ExitStack() as restore:
        for operator in settings.operators:
            restore.callback(_restore_precision, operator, operator.fp32_precision)
        with suppress(RuntimeError):  # the flag is unreadable if only the newer API was used
            restore.callback(settings.set_flag, settings.get_flag())
            settings.set_flag(settings.full_precision_flag)
        for operator in settings.operators:
            operator.fp32_precision = "ieee"
        yield


def _use_ieee_float32(settings: _PrecisionSettings) -> AbstractContextManager[None]:
    for operator in settings.operators:
        if operator.fp32_precision in _REDUCED_PRECISIONS:
            return _override_settings(settings)
    return nullcontext()


@contextmanager
def disable_tf32(device_type: str) -> Iterator[None]:
    """Runs float32 matrix products, convolutions and recurrent layers without rounding to TF32 or bfloat16."""
    with (
        _use_ieee_float32(_MATMUL_SETTINGS),
        _use_ieee_float32(_CUDNN_SETTINGS) if device_type == "cuda" else nullcontext(),
    ):
        yield


def use_full_precision(device_type: str) -> AbstractContextManager[Any]:
    """Disables autocast and TF32 matrix products, whose rounding error would leak into protected subspaces.

    It runs in every optimizer step, so it changes no setting that is already at full precision.
    """
    return (
        _use_full_precision(device_type)
        if torch.is_autocast_enabled(device_type)
        else _use_ieee_float32(_MATMUL_SETTINGS)
    )


@contextmanager
def _use_full_precision(device_type: str) -> Iterator[None]:
    with torch.autocast(device_type, enabled=False), _use_ieee_float32(_MATMUL_SETTINGS):
        yield
