"""The base class of k-winners and heterogeneous dropout: gate installation, activation counts and state."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...formats.pickle_support import Stored
from ...formats.versions import create_header, read_versioned_state
from ..distributed import DistributedGroup
from ..tracing.forward_pass import (
    Forward,
    call_model,
    create_dry_run,
    enter_inspection_mode,
    extract_model_inputs,
    has_lazy_tensors,
    is_multi_task,
)
from ..tracing.model_inspection import (
    Patterns,
    get_model_device,
    get_named_modules,
    get_named_parameters,
    normalize_patterns,
    unwrap_model,
)
from .gate import Gate, Site
from .gate_set import GateSet, Run
from .site_selection import create_no_site_error, select_sites


def compute_jensen_shannon_divergence(counts: Tensor, other_counts: Tensor) -> float:
    """The divergence in nats between two activation count vectors (equation 3). Higher means less overlap."""
    p, q = (c.double() / c.sum().clamp(min=1) for c in (counts, other_counts))
    mixture = (p + q) / 2
    return float((p.xlogy(p) + q.xlogy(q)).sum() / 2 - mixture.xlogy(mixture).sum())


def count_activations(model: nn.Module, batches: Iterable[Any], forward: Forward) -> dict[str, Tensor]:
    """By site name, how often each unit's output is positive in an eval-mode pass, on this rank."""
    with enter_inspection_mode(model), GateSet(model).count_activations() as counts:
        for batch in batches:
            forward(batch)
    return counts


def all_reduce_counts(model: nn.Module, counts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The counts summed over all ranks, as integer tensors on the CPU."""
    group = DistributedGroup(model)
    return {name: group.all_reduce_sum(count).cpu() for name, count in counts.items()}


class GateMethod(Stored, ABC):
    """Configures either `k` or the dropout of each of its gates. Methods that select the same site share its gate.

    Attributes:
        counts: By site name, each unit's number of positive activations in all finished tasks.
    """

    stored_type = "GateMethod"
    stored_fields = {
        "at": "at",
        "counts": "counts",
        "_last_task": "_last_task_counts",
        "_model": "_model",
        "_sites": "_site_names",
    }
    state_format: ClassVar[str]

    def __init__(self, at: Patterns | None) -> None:
        super().__init__()
        self.at = None if at is None else normalize_patterns(at)
        self.counts: dict[str, Tensor] = {}
        self._last_task_counts: dict[str, Tensor] = {}
        self._model: nn.Module | None = None
        self._site_names: list[str] = []

    @property
    def gates(self) -> dict[str, Gate]:
        """The gates by site name. Empty until they are installed."""
        gates = {} if self._model is None else GateSet(self._model).get_named_gates()
        return {name: gates[name] for name in self._site_names if name in gates}

    def check_site(self, site: Site) -> None:
        """Raises `ValueError` if the settings are invalid for `site`."""

    @abstractmethod
    def configure_gate(self, gate: Gate, device: torch.device) -> None:
        """Writes this method's settings to `gate`."""

    def attach(self, model: nn.Module, batch: Any = None) -> nn.Module:
        """Installs the gates in `model`, in place. In a strategy, the plugin calls this itself.

        Args:
            model: Any torch model with a hidden activation. Its class and `state_dict` are unchanged.
            batch: An input for the dry run that finds the sites. Without one, a model whose input shape cannot
                be inferred from its first layer gets its gates during its first call. Attach again with a
                batch after adding hidden layers.

        Returns:
            The same model.

        Raises:
            ValueError: The model has no such sites, or the settings or counts do not match them.
        """
        root = unwrap_model(model)
        if batch is not None:
            self._place(model, create_dry_run(root, extract_model_inputs(root, batch)))
        elif self._model is not root:
            if self.at is None and not has_lazy_tensors(model) and _count_matrices(model) < 2:
                raise create_no_site_error()
            GateSet(model).install_without_data(self._place)
        return model

    def _place(self, model: nn.Module, run: Run) -> None:
        # Pickles of `FirstCall` refer to this method by name.
        gate_set = GateSet(model)
        graph = gate_set.trace_dataflow(run)
        sites = select_sites(graph, self.at)
        for site in sites:
            self.check_site(site)
        existing_names = self._site_names if self._model is unwrap_model(model) else []
        if not existing_names:
            _check_counts_match_sites(self.counts, {site.name: site.width for site in sites}, model)
        installed_names = [gate.site.name for gate in gate_set.install_gates(sites, graph, run)]
        self._model, self._site_names = unwrap_model(model), list(dict.fromkeys([*existing_names, *installed_names]))
        self._configure_gates()

    def _configure_gates(self) -> None:
        if self._model is not None:
            for gate in self.gates.values():
                self.configure_gate(gate, get_model_device(self._model))

    def update(self, model: nn.Module, batches: Iterable[Any], *, forward: Forward | None = None) -> None:
        """Ends a task of a plain loop, by counting each unit's positive activations on `batches`.

        Args:
            model: The model. Its gates are installed if it has none yet.
            batches: Model inputs: tensors, tuples of arguments or mappings of keyword arguments.
            forward: Runs the model on a batch, for batches of any other type.

        Raises:
            ValueError: `batches` is empty.
        """
        run = forward or (lambda batch: call_model(unwrap_model(model), batch))
        remaining = iter(batches)
        if (first_batch := next(remaining, None)) is None:
            raise ValueError("batches has no samples. Pass a non-empty list or loader, not an exhausted iterator.")
        self._place(model, lambda: run(first_batch))
        self._add_task_counts(all_reduce_counts(model, count_activations(model, chain([first_batch], remaining), run)))
        self._configure_gates()

    def _add_task_counts(self, counts: Mapping[str, Tensor]) -> None:
        self._last_task_counts = {name: counts[name] for name in self._site_names if name in counts}
        self.counts = self.counts | {
            name: self.counts.get(name, 0) + new for name, new in self._last_task_counts.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """The activation counts, as tensors and plain values."""
        return create_header(self.state_format) | {
            "counts": _clone_counts(self.counts),
            "last_task": _clone_counts(self._last_task_counts),
        }

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Raises `ValueError` if a `state` of the current version is corrupt or does not match the gates."""
        tables = (state["counts"], state["last_task"])
        is_valid = all(isinstance(table, Mapping) and all(map(_is_count_vector, table.values())) for table in tables)
        if not is_valid or any(len(state["counts"].get(name, ())) != len(last) for name, last in tables[1].items()):
            raise ValueError(
                f"This {self.state_format} state is corrupt: 'counts' and 'last_task' must have one non-negative "
                "integer for each unit. Load an earlier copy."
            )
        if self._model is not None:
            widths = {name: gate.site.width for name, gate in self.gates.items()}
            _check_counts_match_sites(state["counts"], widths, self._model)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the counts. If no model is attached yet, they are validated when one is.

        Args:
            state: From `state_dict`.

        Raises:
            ValueError: The state is corrupt, is from a newer release, or does not match. Nothing is changed.
        """
        state = read_versioned_state(state, self.state_format, ("counts", "last_task"))
        self.check_state(state)
        self.counts, self._last_task_counts = _clone_counts(state["counts"]), _clone_counts(state["last_task"])
        self._configure_gates()


def _count_matrices(model: nn.Module) -> int:
    return sum(parameter.dim() > 1 for parameter in get_named_parameters(model).values())


def _is_count_vector(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.dim() != 1:
        return False
    return bool((value.isfinite() & (value >= 0) & (value == value.long())).all())


def _clone_counts(counts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: count.to("cpu", torch.int64, copy=True) for name, count in counts.items()}


def _check_counts_match_sites(counts: Mapping[str, Tensor], widths: Mapping[str, int], model: nn.Module) -> None:
    saved, modules = {name: len(count) for name, count in counts.items()}, get_named_modules(model)
    # One pass of a model with a branch per task reaches only some of its sites.
    other_branch_sites = {
        name for name in saved if is_multi_task(unwrap_model(model)) and name.partition("#")[0] in modules
    }
    is_match = all(
        widths[name] == width if name in widths else name in other_branch_sites for name, width in saved.items()
    )
    if not is_match:
        raise ValueError(
            f"The saved counts do not match this model: they are for the sites and widths {saved}, "
            f"and it has {dict(widths)}. Use the model and the at= that they were recorded with, or a new plugin."
        )
