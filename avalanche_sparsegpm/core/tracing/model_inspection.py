"""Lookup of a model's modules and tensors by name, independent of its wrappers."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...argument_validation import create_unknown_name_error
from .. import torch_internals
from ..torch_internals import ORIGINAL_MODULE_ATTRIBUTE

Patterns = str | Sequence[str]
_PEFT_WRAPPER_PATTERN = re.compile(r"(?<![^.])(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(\.|$)")
_PEFT_PREFIX_PATTERNS = [
    re.compile(rf"(?<![^.]){prefix}\.") for prefix in (r"base_model\.(lora_model\.)?model", "base_model")
]


def unwrap_model(model: nn.Module) -> nn.Module:
    """The model inside any data-parallel and `torch.compile` wrappers."""
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return unwrap_model(model.module)
    if hasattr(model, ORIGINAL_MODULE_ATTRIBUTE):
        return unwrap_model(getattr(model, ORIGINAL_MODULE_ATTRIBUTE))
    return model


def is_compiled(model: nn.Module) -> bool:
    return any(map(torch_internals.is_compiled, model.modules()))


def _strip_compile_wrapper(name: str) -> str:
    return name.replace(f"{ORIGINAL_MODULE_ATTRIBUTE}.", "").removesuffix(f".{ORIGINAL_MODULE_ATTRIBUTE}")


def get_named_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {_strip_compile_wrapper(name): module for name, module in unwrap_model(model).named_modules()}


def is_quantized(tensor: Tensor | None) -> bool:
    """Whether `tensor` holds a quantized weight, whose storage cannot be trained, restored or read as values."""
    return tensor is not None and (hasattr(tensor, "quant_state") or tensor.dtype in (torch.int8, torch.uint8))


def get_logical_shape(tensor: Tensor) -> tuple[int, ...]:
    """The shape of `tensor`, or of the matrix that it holds in packed form."""
    quantization = getattr(tensor, "quant_state", None)
    return tuple((tensor if quantization is None else quantization).shape)


def get_named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, apart from quantized ones."""
    parameters = unwrap_model(model).named_parameters()
    return {_strip_compile_wrapper(name): parameter for name, parameter in parameters if not is_quantized(parameter)}


def get_named_tensors(model: nn.Module, *, include_aliases: bool = False) -> dict[str, Tensor]:
    """The parameters, quantized ones included, and the persistent floating-point buffers."""
    root = unwrap_model(model)
    persistent = root.state_dict(keep_vars=True)
    buffers = [
        (name, buffer)
        for name, buffer in root.named_buffers(remove_duplicate=not include_aliases)
        if name in persistent and buffer.is_floating_point()
    ]
    return {
        _strip_compile_wrapper(name): tensor
        for name, tensor in [*root.named_parameters(remove_duplicate=not include_aliases), *buffers]
    }


def are_same_tensors(first: Iterable[Tensor], second: Iterable[Tensor]) -> bool:
    """Whether `first` and `second` hold identical objects in the same order."""
    return [id(tensor) for tensor in first] == [id(tensor) for tensor in second]


def get_model_device(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def get_layer_name(weight: str) -> str:
    return weight.removesuffix(".weight").removesuffix(".base_layer")


def normalize_patterns(patterns: Patterns) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def matches_pattern(name: str, pattern: str) -> bool:
    """Whether the glob `pattern` matches the tensor `name` or one of its ancestor modules."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def list_unwrapped_names(name: str) -> list[str]:
    """The names that a tensor or a module may have had before PEFT wrapped the model, the most probable first."""
    name = _PEFT_WRAPPER_PATTERN.sub("", name).removesuffix(".")
    return list(dict.fromkeys([*(pattern.sub("", name, count=1) for pattern in _PEFT_PREFIX_PATTERNS), name]))


def matches_any_name(name: str, pattern: str) -> bool:
    """As `matches_pattern`, for `name` and for the name that the tensor had before PEFT wrapped the model."""
    return any(matches_pattern(candidate, pattern) for candidate in (name, *list_unwrapped_names(name)))


def select_tensor_names(model: nn.Module, patterns: Sequence[str], option: str) -> set[str]:
    """The names of the tensors that `patterns` match under any alias. Each must match a tensor or a module."""
    if not patterns:
        return set()
    aliases = get_named_tensors(model, include_aliases=True)
    selected_ids = set()
    for pattern in patterns:
        matched_ids = {id(tensor) for name, tensor in aliases.items() if matches_any_name(name, pattern)}
        if not matched_ids and not any(
            _has_tensors(m) for n, m in get_named_modules(model).items() if matches_pattern(n, pattern)
        ):
            raise create_unknown_name_error(f"parameter in {option}:", pattern, aliases)
        selected_ids |= matched_ids
    return {name for name, tensor in get_named_tensors(model).items() if id(tensor) in selected_ids}


def _has_tensors(module: nn.Module) -> bool:
    return any(isinstance(value, Tensor) for value in [*vars(module).values(), *module.buffers()])
