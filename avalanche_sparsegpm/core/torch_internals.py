"""Every private torch API that the package uses. If one is missing, the result is the conservative value."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_map_only

ORIGINAL_MODULE_ATTRIBUTE = "_orig_mod"
_OPTIMIZER_MODULE = sys.modules[Optimizer.__module__]  # torch.optim hides its submodules
_UNKNOWN_HOOKS = {0: "an unknown hook"}
_CHECKPOINT_GENERATORS = ("_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl")


def is_compiled(module: nn.Module) -> bool:
    return hasattr(module, ORIGINAL_MODULE_ATTRIBUTE) or getattr(module, "_compiled_call_impl", None) is not None


def is_transformed(tensor: Tensor) -> bool:
    """Whether `tensor` is a wrapper created by `vmap` or another `torch.func` transform."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_eager(tensor: Tensor) -> bool:
    """Whether no compiler, tracer or dispatch mode records operations on `tensor`, so that numpy may read it."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return type(tensor) is Tensor and not is_transformed(tensor) and not is_in_torch_dispatch_mode()


def is_higher_order_operator(func: Any) -> bool:
    """Whether `func` is an operator such as `torch.cond`, which calls its function arguments."""
    return isinstance(func, torch._ops.HigherOrderOperator)


def is_in_backward_pass() -> bool:
    """True while activation checkpointing recomputes a block."""
    return torch._C._current_graph_task_id() != -1


def call_after_backward_pass(function: Callable[[], None]) -> None:
    """Calls `function` when the running backward pass has accumulated all of its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def preserve_version_counters(tensors: Iterable[Tensor]) -> AbstractContextManager[None]:
    """On exit, resets the counters by which autograd detects in-place writes to `tensors`."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(tensors))


def is_autograd_saving_references() -> bool:
    """False if autograd may save copies: under checkpointing, other saved-tensor hooks or forward-mode AD."""
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return hooks is not None and hooks(False) is None and getattr(torch.autograd.forward_ad, "_current_level", 0) < 0


def get_step_hooks(optimizer: Optimizer) -> list[Any]:
    """The local and global step hooks of `optimizer`, and any replacement of its `step` method."""
    tables = [getattr(optimizer, f"_optimizer_step_{phase}_hooks", _UNKNOWN_HOOKS) for phase in ("pre", "post")]
    tables += [
        getattr(_OPTIMIZER_MODULE, f"_global_optimizer_{phase}_hooks", _UNKNOWN_HOOKS) for phase in ("pre", "post")
    ]
    hooks = [hook for table in tables for hook in table.values()]
    step_override = vars(optimizer).get("step")
    return hooks if step_override is None or hasattr(step_override, "_wrapped_by_lr_sched") else [*hooks, step_override]


def accepts_step_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that never called `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "_backward_hooks", True) or getattr(parameter, "_post_accumulate_grad_hooks", True))


def has_backward_hooks(model: nn.Module) -> bool:
    names = ("_backward_hooks", "_backward_pre_hooks")
    has_global_hooks = any(getattr(nn.modules.module, f"_global{name}", True) for name in names)
    return has_global_hooks or any(getattr(module, name, True) for module in model.modules() for name in names)


def _call_without_checkpoint(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args)


def _yield_without_checkpoint(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield


@contextmanager
def disable_checkpointing() -> Iterator[None]:
    """Makes `torch.utils.checkpoint` an ordinary call, because a recomputed block would not be traced."""
    module = torch.utils.checkpoint
    with ExitStack() as stack:
        stack.enter_context(patch.object(module, "CheckpointFunction", SimpleNamespace(apply=_call_without_checkpoint)))
        for name in _CHECKPOINT_GENERATORS:
            if hasattr(module, name):
                stack.enter_context(patch.object(module, name, _yield_without_checkpoint))
        yield


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Applies `function` to each tensor in nested containers, and preserves their types."""
    return tree_map_only(Tensor, function, value)


def has_forward_hooks(modules: Iterable[nn.Module]) -> bool:
    registry = nn.modules.module
    if getattr(registry, "_global_forward_hooks", True) or getattr(registry, "_global_forward_pre_hooks", True):
        return True
    return any(getattr(m, "_forward_hooks", True) or getattr(m, "_forward_pre_hooks", True) for m in modules)


def remove_only_forward_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    """Removes `hook` and returns True, unless it is not the module's only forward hook."""
    hooks = getattr(module, "_forward_hooks", _UNKNOWN_HOOKS)
    is_only_hook = list(hooks.values()) == [hook]
    if is_only_hook:
        hooks.clear()
    return is_only_hook


def has_bfloat16_kernels(device: torch.device) -> bool:
    """False on a CPU for which oneDNN has no bfloat16 kernels, where torch falls back to much slower loops."""
    return device.type != "cpu" or bool(getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", bool)())
