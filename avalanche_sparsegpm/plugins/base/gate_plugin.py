"""Base class of the gate plugins: tracks the strategy's model, counts activations and logs metrics."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor

from ...core.gates.base import GateMethod, compute_jensen_shannon_divergence
from ...core.tracing.forward_pass import is_multi_task
from ...core.tracing.model_inspection import get_named_modules, unwrap_model
from ..strategy import Strategy
from .data_passes import create_example_forward
from .strategy_hooks import ExperienceLoop
from .task_plugin import TaskPlugin


class GatePlugin(GateMethod, TaskPlugin):
    stored_fields = {"_this_task": "_current_task_counts"}
    not_stored = ("_traced_configurations",)
    _current_task_counts: Mapping[str, Tensor] = MappingProxyType({})
    _traced_configurations: frozenset[Any] = frozenset()

    def _refresh_sites(self, strategy: Strategy) -> None:
        """Selects the sites again if the model has new modules, or a new task label may select another branch."""
        root = unwrap_model(strategy.model)
        tasks = getattr(strategy.experience.logging(), "task_labels", ()) if is_multi_task(root) else ()
        configuration = (tuple(get_named_modules(root)), frozenset(tasks))
        if self._model is not root:
            self._traced_configurations = frozenset()
        if (
            configuration not in self._traced_configurations
            and (run_forward := create_example_forward(strategy)) is not None
        ):
            self._place(strategy.model, run_forward)
            self._traced_configurations |= {configuration}

    def state_dict(self) -> dict[str, Any]:
        """Returns the activation counts, as tensors and plain values. Raises during an unfinished online task."""
        self._require_task_boundary()
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the counts. The argument and errors are as for `KWinners.load_state_dict`."""
        self._require_task_boundary()
        super().load_state_dict(state)

    def before_eval_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._refresh_sites(strategy)

    def start_task(self, strategy: Strategy) -> None:
        self._current_task_counts = {}
        self._configure_gates()

    def start_experience(self, strategy: Strategy, loop: ExperienceLoop) -> None:
        self._refresh_sites(strategy)
        for site in self.gates:
            if not loop.claim_key((self.state_format, site)):
                raise ValueError(
                    f"Two {self.state_format} plugins set the gate at '{site}', but a gate takes only one. "
                    "Use one, or give them different sites with at=."
                )
        loop.counts_activations = True

    def end_experience(self, strategy: Strategy, loop: ExperienceLoop) -> None:
        self._current_task_counts = {
            name: self._current_task_counts.get(name, 0) + loop.activation_counts[name] for name in self.gates
        }

    def end_task(self, strategy: Strategy, dataset: Any) -> None:
        if not len(dataset):
            return
        metrics: dict[str, dict[str, Any]] = {}
        for name, counts in self._current_task_counts.items():
            metrics[name] = {"winner_counts": counts.float(), "active_share": float(counts.gt(0).float().mean())}
            if name in self._last_task_counts:
                metrics[name]["jensen_shannon"] = compute_jensen_shannon_divergence(
                    counts, self._last_task_counts[name]
                )
        self._add_task_counts(self._current_task_counts)
        self._current_task_counts = {}
        self.publish_metrics(strategy, "Gates", metrics)

    def after_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        # Deferred until here, or other plugins' end-of-task passes would depend on the plugin order.
        self._configure_gates()
