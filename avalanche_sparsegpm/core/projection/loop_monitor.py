"""The hooks with which `ProjectionMemory.protecting` follows changes to the model's structure."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..tracing.forward_pass import is_inspecting
from ..tracing.model_inspection import unwrap_model
from ..transient_hook import TransientHook
from ..user_warnings import WarningRegistry
from .constraint_set import ConstraintSet
from .merged_adapters import MergeTracker, unmerge_temporarily


class _FirstGradient(NamedTuple):
    """A parameter, its values before any update, and the forward pass that gave it its first gradient, if known."""

    parameter: Tensor
    initial_values: Tensor
    run: Callable[[], Any] | None


class LoopMonitor(ExitStack):
    """Traces the parameters that the memory does not cover, and rejects training with merged adapters.

    The model is traced at its first forward pass, and whenever the optimizer's parameter count has changed. A parameter
    that such a pass does not use is traced with the first pass that gives it a gradient.

    Args:
        find_untraced: Returns the trainable parameters that are free only because no traced pass has used them.
        find_free: Returns the names of the tensors that are free.
    """

    def __init__(
        self,
        constraint_set: ConstraintSet,
        optimizer: Optimizer,
        find_untraced: Callable[[], Mapping[str, Tensor]],
        find_free: Callable[[], set[str]],
    ) -> None:
        super().__init__()
        self._constraint_set, self._optimizer = constraint_set, optimizer
        self._merge_tracker = MergeTracker(constraint_set)
        self.enter_context(self._merge_tracker.override_methods())
        self._find_untraced, self._find_free = find_untraced, find_free
        self._parameter_count = 0
        frozen_tensors = constraint_set.frozen_tensors.items()
        self._untrainable = {name: frozen.tensor for name, frozen in frozen_tensors if not frozen.tensor.requires_grad}
        self._run_last_pass: Callable[[], Any] | None = None
        self._watched_names: set[str] = set()
        self._first_gradients: dict[str, _FirstGradient] = {}
        self._gradient_hooks = self.enter_context(ExitStack())
        self._watch_untraced_parameters()
        root = unwrap_model(constraint_set.model)
        self.enter_context(root.register_forward_pre_hook(TransientHook(self._handle_forward), with_kwargs=True))

    def _watch_untraced_parameters(self) -> None:
        self._gradient_hooks.close()
        parameters = self._find_untraced()
        self._watched_names = set(parameters)
        for name, parameter in parameters.items():
            hook = TransientHook(partial(self._record_first_gradient, name))
            self._gradient_hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))

    def _record_first_gradient(self, name: str, parameter: Tensor) -> None:
        if name in self._watched_names:
            self._watched_names.remove(name)
            self._first_gradients[name] = _FirstGradient(parameter, parameter.detach().clone(), self._run_last_pass)

    @torch.compiler.disable
    def _handle_forward(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if is_inspecting():
            return
        is_merged = self._merge_tracker.synchronize_base_weights()
        if is_merged and model.training and torch.is_grad_enabled():
            raise ValueError(
                "The model has merged adapters, which get no gradient. Call unmerge_adapter() before training "
                "continues, or merge_and_unload() to keep the merged weights."
            )
        if is_merged:
            return
        self._warn_unfrozen_parameters()
        self._trace_first_gradients()
        run = partial(model, *args, **kwargs)
        parameter_count = sum(len(group["params"]) for group in self._optimizer.param_groups)
        if parameter_count != self._parameter_count:
            self._parameter_count = parameter_count
            self._constraint_set.constrain_added_parameters(run)
            self._watch_untraced_parameters()
        self._run_last_pass = run if self._watched_names else None

    def _warn_unfrozen_parameters(self) -> None:
        if names := [name for name, tensor in self._untrainable.items() if tensor.requires_grad]:
            self._untrainable = {name: tensor for name, tensor in self._untrainable.items() if not tensor.requires_grad}
            WarningRegistry().warn_once(
                "unfrozen",
                "These parameters had requires_grad=False when protection began, and stay frozen until it ends: {}. "
                "Unfreeze them before training, or list them in free=.",
                [name for name in names if name in self._constraint_set.frozen_tensors],
            )

    @contextmanager
    def prepare_finalization(self) -> Iterator[None]:
        """Traces the remaining parameters. Inside the context, every adapter is unmerged and its base is restored."""
        self._merge_tracker.synchronize_base_weights()
        with unmerge_temporarily(self._constraint_set.model):
            self._merge_tracker.synchronize_base_weights()
            self._trace_first_gradients()
            yield

    def _trace_first_gradients(self) -> None:
        """Traces the parameters that have had their first gradient, and reverts those that turn out not to be free."""
        first_gradients, self._first_gradients = self._first_gradients, {}
        if not first_gradients:
            return
        WarningRegistry().warn_once(
            "untraced",
            "These parameters train without protection, and their effect on earlier outputs is unknown, because the "
            "model's own forward method did not run: {}. Call the model itself, or list them in free=.",
            [name for name, (_, _, run) in first_gradients.items() if run is None],
        )
        trained_values = {name: entry.parameter.detach().clone() for name, entry in first_gradients.items()}
        for parameter, initial_values, _ in first_gradients.values():
            parameter.data.copy_(initial_values)
        try:
            for run in dict.fromkeys(run for _, _, run in first_gradients.values() if run is not None):
                self._constraint_set.constrain_added_parameters(run)
        finally:
            for name in first_gradients.keys() & self._find_free():
                first_gradients[name].parameter.data.copy_(trained_values[name])
