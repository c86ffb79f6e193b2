"""Forward passes of a user's model, without side effects."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .model_inspection import get_model_device, unwrap_model
from .predictions import find_predictions

Forward = Callable[[Any], Any]
PENDING_GATES_ATTRIBUTE = "_sparsegpm_waiting"  # set on a model whose gates are installed at its first call
_INSPECTING = ContextVar("inspecting", default=False)


def iterate_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from iterate_tensors(item)


def has_logits(output: Any) -> bool:
    """Whether `output` is a mapping with a "logits" tensor, as a Hugging Face model returns."""
    return isinstance(output, Mapping) and isinstance(output.get("logits"), Tensor)


def get_prediction_tensors(output: Any) -> list[Tensor]:
    """The tensors of `find_predictions`, with the main logits first."""
    return [prediction.tensor for prediction in find_predictions(output)]


def is_multi_task(model: nn.Module) -> bool:
    """Whether this is an Avalanche `MultiTaskModule`, which takes task labels."""
    return hasattr(model, "forward_single_task")


def uses_batch_statistics(model: nn.Module) -> bool:
    """Whether a normalization layer uses batch statistics in eval mode too."""
    return any(getattr(module, "running_mean", True) is None for module in model.modules())


def extract_model_inputs(model: nn.Module, batch: Any) -> Any:
    """The part of a loader's batch, (x, y) or (x, y, task labels), that the model takes."""
    if isinstance(batch, Tensor):
        batch = [batch]
    if not isinstance(batch, list | tuple):
        return batch
    if is_multi_task(model):
        return [batch[0], batch[-1] if len(batch) > 1 else torch.zeros(len(batch[0]), dtype=torch.long)]
    parameters = inspect.signature(model.forward).parameters.values()
    required_count = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    return list(batch) if required_count > 1 else batch[0]


def call_model(model: nn.Module, inputs: Any, /, **options: Any) -> Any:
    """Runs the model on a tensor, a tuple of arguments or a mapping of keyword arguments."""
    device = get_model_device(model)

    def move_to_device(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(inputs, Mapping):
        return model(**{key: move_to_device(value) for key, value in inputs.items()})
    return model(*map(move_to_device, inputs if isinstance(inputs, list | tuple) else [inputs]), **options)


def create_default_forward(model: nn.Module) -> Forward:
    """Returns a function that runs the unwrapped model on a loader's batch."""
    root = unwrap_model(model)
    return lambda batch: call_model(root, extract_model_inputs(root, batch))


def create_dry_run(model: nn.Module, inputs: Any, **options: Any) -> Callable[[], Any]:
    """Returns a function that runs the unwrapped model on `inputs`, such that each layer runs once."""
    root = unwrap_model(model)
    if is_multi_task(root) and isinstance(inputs, list | tuple):
        inputs = _duplicate_first_sample(inputs)  # a single task, but no batch axis of size 1 to be squeezed
    return lambda: call_model(root, inputs, **options)


def _duplicate_first_sample(arguments: Sequence[Any]) -> list[Any]:
    return [value[[0, 0]] if isinstance(value, Tensor) and value.dim() else value for value in arguments]


def initialize_lazy_model(model: nn.Module, run: Callable[[], Any]) -> None:
    """Calls `run` if the model needs a first call to materialize its lazy tensors or to install its gates."""
    if PENDING_GATES_ATTRIBUTE in vars(unwrap_model(model)) or has_lazy_tensors(model):
        with enter_inspection_mode(model):
            run()


def has_lazy_tensors(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers())))


def is_inspecting() -> bool:
    """Whether the current pass runs inside `enter_inspection_mode`."""
    return _INSPECTING.get()


def set_eval_mode(model: nn.Module) -> None:
    model.eval()
    for module in model.modules():
        # Avalanche's TrainEvalModel evaluates through class means, which are not trained and may not exist yet.
        if hasattr(module, "train_classifier") and hasattr(module, "eval_classifier"):
            module.training = True


def fork_random_state() -> AbstractContextManager[None]:
    """Restores the RNG state of the CPU and of every accelerator device on exit, since `torch.manual_seed` sets all."""
    accelerator = torch.accelerator.current_accelerator()
    module = torch.get_device_module(accelerator or "cpu")
    # Reading the state would initialize the accelerator, after which the process cannot fork. MPS has no such step.
    if accelerator is None or not getattr(module, "is_initialized", module.is_available)():
        return torch.random.fork_rng([])
    return torch.random.fork_rng(range(module.device_count()), device_type=accelerator.type)


@contextmanager
def enter_inspection_mode(model: nn.Module) -> Iterator[None]:
    """Eager eval mode without gradients. Restores the module modes and the RNG state on exit."""
    modes = [(module, module.training) for module in model.modules()]
    with fork_random_state(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        token = _INSPECTING.set(True)
        try:
            set_eval_mode(model)
            yield
        finally:
            _INSPECTING.reset(token)
            for module, training in modes:
                if module.training != training:
                    module.train(training)
