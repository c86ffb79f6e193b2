"""Extra passes over an experience, with the strategy's data loading and forward method."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from avalanche.training.losses import MaskedCrossEntropy
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from ...core.distributed import DistributedGroup
from ...core.objective import Objective, measure_objective
from ...core.tracing.batches import count_samples
from ...core.tracing.forward_pass import (
    Forward,
    enter_inspection_mode,
    has_logits,
    iterate_tensors,
    uses_batch_statistics,
)
from ...core.tracing.model_inspection import unwrap_model
from ..avalanche_internals import concatenate_training_datasets, get_loss_function, move_minibatch_to_device
from ..strategy import Strategy
from .sampling import SampleLoader, create_sample_loader

_PREVIEW_SAMPLE_COUNT = 512
_MAX_BATCH_SIZE, _MAX_ACTIVATION_COUNT = 512, 2**22


def _get_loader_options(strategy: Strategy) -> dict[str, Any]:
    """Returns the collate function and worker options of the strategy's current loader."""
    loader = strategy.dataloader
    loader_arguments = vars(loader) if isinstance(loader, DataLoader) else getattr(loader, "loader_kwargs", {})
    options = {name: loader_arguments[name] for name in ("num_workers", "worker_init_fn") if loader_arguments.get(name)}
    collate = loader_arguments.get("collate_fn")
    collates_batches = not isinstance(loader, DataLoader) or loader.batch_sampler is not None
    if collates_batches and collate not in (None, default_collate):
        options["collate_fn"] = collate
    return options


def create_strategy_loader(
    strategy: Strategy,
    dataset: Any,
    sample_count: int | None = None,
    seed: int = 0,
    *,
    balanced: bool = True,
    batch_size: int | None = None,
) -> SampleLoader:
    """Calls `create_sample_loader` with the strategy's batch size, collate function and workers."""
    process_group = DistributedGroup(strategy.model)
    return create_sample_loader(
        dataset,
        batch_size or strategy.train_mb_size,
        process_group,
        sample_count,
        seed,
        balanced=balanced,
        **_get_loader_options(strategy),
    )


@contextmanager
def use_strategy_forward(strategy: Strategy) -> Iterator[Forward]:
    """Yields a function that runs a batch through `strategy.forward`, on the unwrapped model."""
    model, minibatch, output = strategy.model, strategy.mbatch, strategy.mb_output

    def run_forward(batch: Any) -> Any:
        strategy.mbatch = batch
        move_minibatch_to_device(strategy)
        return strategy.forward()

    try:
        strategy.model = unwrap_model(model)
        yield run_forward
    finally:
        strategy.model, strategy.mbatch, strategy.mb_output = model, minibatch, output


def create_example_batch(strategy: Strategy) -> Any:
    """Returns a batch of the first sample twice, or None if there are no data.

    It has a single task label, but no batch dimension of size 1 that a model could squeeze out.
    """
    dataset = next((data for data in (strategy.experience.dataset, strategy.adapted_dataset) if data), None)
    if dataset is None:
        return None
    dataset = dataset.eval()
    collate = _get_loader_options(strategy).get("collate_fn", dataset.collate_fn)
    with enter_inspection_mode(strategy.model):  # a transform may draw random numbers
        return collate([dataset[0], dataset[0]])


def create_example_forward(strategy: Strategy) -> Callable[[], Any] | None:
    """Returns a function that runs the model on `create_example_batch(strategy)`, or None if there are no data."""
    batch = create_example_batch(strategy)

    def run_forward() -> Any:
        with use_strategy_forward(strategy) as forward:
            return forward(batch)

    return None if batch is None else run_forward


def has_softmax_loss(strategy: Strategy, batch: Any) -> bool:
    """Returns whether the loss depends on the outputs only through a softmax, tested by its gradient on `batch`."""
    with enter_inspection_mode(strategy.model), use_strategy_forward(strategy) as forward:
        output = forward(batch)
        if has_logits(output):
            return True
        if not isinstance(output, Tensor) or output.dim() < 2:
            return False
        if output.logsumexp(1).abs().max() < 1e-3:  # the model applies the log-softmax itself
            return True
        strategy.mb_output = random_logits = torch.randn_like(output, dtype=torch.float32).to(output).requires_grad_()
        try:
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(strategy.criterion(), random_logits)
        except Exception:  # the loss needs more than the forward output, as a contrastive loss does
            return False
    # Softmax is shift-invariant, so each sample's gradient sums to zero.
    gradient, tolerance = gradient.float(), max(1e-4, 4 * torch.finfo(gradient.dtype).eps)
    return bool(gradient.sum(1).norm() <= tolerance * gradient.norm())


def select_batch_size(strategy: Strategy, dataset: Any) -> int:
    """Returns a batch size for extra passes. For a small model it exceeds the strategy's, to save Python overhead."""
    if uses_batch_statistics(strategy.model):
        return strategy.train_mb_size
    activation_count = 0

    def count_activations(module: nn.Module, inputs: Any, outputs: Any) -> None:
        nonlocal activation_count
        activation_count += sum(tensor.numel() for tensor in iterate_tensors([inputs, outputs]))

    with enter_inspection_mode(strategy.model), use_strategy_forward(strategy) as forward, ExitStack() as hooks:
        batch = next(iter(create_strategy_loader(strategy, dataset, 2, balanced=False)))
        for module in strategy.model.modules():
            if isinstance(module, torch.jit.ScriptModule):  # its activations cannot be counted
                return strategy.train_mb_size
            hooks.enter_context(module.register_forward_hook(count_activations))
        forward(batch)
    affordable_size = _MAX_ACTIVATION_COUNT * count_samples(batch) // max(1, activation_count)
    return max(strategy.train_mb_size, min(_MAX_BATCH_SIZE, affordable_size))


def load_sample_batches(strategy: Strategy, dataset: Any = None) -> list[Any]:
    """Returns a few hundred samples of `dataset`, by default the current experience. Each rank gets the same."""
    dataset = concatenate_training_datasets(strategy) if dataset is None else dataset
    with enter_inspection_mode(strategy.model), use_strategy_forward(strategy):
        return list(create_strategy_loader(strategy, dataset, max(_PREVIEW_SAMPLE_COUNT, strategy.train_mb_size)))


def measure_strategy_objective(strategy: Strategy, batches: list[Any]) -> Objective:
    if isinstance(get_loss_function(strategy), MaskedCrossEntropy):  # its mask may not be set yet
        return Objective()
    with enter_inspection_mode(strategy.model), use_strategy_forward(strategy) as forward:
        outputs, fields = forward(batches[0]), strategy.mbatch
        has_targets = isinstance(fields, list | tuple) and len(fields) > 1

        def compute_loss(outputs: Any, targets: Any) -> Tensor:
            strategy.mbatch, strategy.mb_output = [fields[0], targets, *fields[2:]] if has_targets else fields, outputs
            return strategy.criterion()

        if not has_targets:
            return measure_objective(compute_loss, outputs, None)
        return measure_objective(compute_loss, outputs, fields[1], [batch[1] for batch in batches[1:]])
