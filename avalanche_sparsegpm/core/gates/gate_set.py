"""Installation and lookup of a model's gates."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...formats.pickle_support import Stored
from ..tracing.dataflow_graph import DataflowGraph
from ..tracing.forward_pass import (
    PENDING_GATES_ATTRIBUTE,
    create_dry_run,
    enter_inspection_mode,
    has_lazy_tensors,
    initialize_lazy_model,
)
from ..tracing.model_inspection import get_model_device, get_named_modules, is_compiled, unwrap_model
from .gate import Gate, Site
from .hook import ModuleGates

Run = Callable[[], Any]
GateInstaller = Callable[[nn.Module, Run], None]
_GATES_ATTRIBUTE = "_sparsegpm_gates"
_PREPARE_SCRIPTABLE_ATTRIBUTE = "__prepare_scriptable__"


def get_module_gates(module: nn.Module) -> ModuleGates | None:
    return vars(module).get(_GATES_ATTRIBUTE)


class GateSet:
    """Installs and finds a model's gates, and counts activations. Gates are module attributes, so copies keep them."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def _get_hooks(self) -> list[ModuleGates]:
        return [hook for hook in map(get_module_gates, self.model.modules()) if hook is not None]

    def get_named_gates(self) -> dict[str, Gate]:
        """Every gate, by site name."""
        return {gate.site.name: gate for hook in self._get_hooks() for gate in hook.gates if gate}

    def trace_dataflow(self, run: Run, *, training: bool = False) -> DataflowGraph:
        """The dataflow graph of the model with its gates bypassed."""
        initialize_lazy_model(self.model, run)
        hooks = self._get_hooks()
        try:
            for hook in hooks:
                hook.bypassed = True
            return DataflowGraph(self.model, run, training=training)
        finally:
            for hook in hooks:
                hook.bypassed = False

    def install_gates(self, sites: Sequence[Site], graph: DataflowGraph, run: Run) -> list[Gate]:
        """Returns the gates at these `sites` of `graph`, and installs those that are missing."""
        previous_count = len(self.get_named_gates())
        gates = [self._get_or_create_gate(site) for site in sites]
        if len(self.get_named_gates()) > previous_count:
            self._align_with_training({site.module for site in sites}, graph, run)
            for module in self.model.modules():
                if isinstance(module, nn.TransformerEncoder):
                    module.use_nested_tensor = False  # top-k selection does not support nested tensors
            if is_compiled(self.model):
                torch.compiler.reset()  # compiled code ignores hooks added later
        return gates

    def _get_or_create_gate(self, site: Site) -> Gate:
        module = get_named_modules(self.model)[site.module]
        if _GATES_ATTRIBUTE not in vars(module):
            hook = vars(module)[_GATES_ATTRIBUTE] = ModuleGates(site.call_count)
            vars(module)[_PREPARE_SCRIPTABLE_ATTRIBUTE] = refuse_scripting
            if site.on_input:
                module.register_forward_pre_hook(hook.on_input)
            else:
                module.register_forward_hook(hook.on_output, prepend=True)
            if site.call_count > 1:
                self._register_reset_hook(hook)
        gates = vars(module)[_GATES_ATTRIBUTE].gates
        index = site.call_index % len(gates)
        if gates[index] is None:
            gates[index] = Gate(site)
        if site.call_count % len(gates) or gates[index].site.width != site.width:
            raise ValueError(
                f"The model's calls of '{site.module}' differ in count or width from when its gates were installed. "
                "Give each layer a separate activation module, or name the layers with at=."
            )
        return gates[index]

    def _register_reset_hook(self, hook: ModuleGates) -> None:
        """Resets `hook.call_index` before each pass, because an interrupted pass leaves it out of sync."""
        unwrap_model(self.model).register_forward_pre_hook(hook.restart)

    def _align_with_training(self, names: set[str], graph: DataflowGraph, run: Run) -> None:
        """Maps the gates to the calls of a train-mode pass, which may have extra calls, as for an auxiliary head."""
        try:
            training_graph = self.trace_dataflow(run, training=True)
        except Exception:  # train mode needs more inputs. A misaligned gate raises its own shape error.
            return
        for name in names:
            hook = vars(get_named_modules(self.model)[name])[_GATES_ATTRIBUTE]
            eval_calls, training_calls = _identify_calls(graph, name), _identify_calls(training_graph, name)
            if training_calls and len(training_calls) != len(eval_calls):
                gate_by_call = dict(zip(eval_calls, hook.gates, strict=False))
                if len(hook.gates) == 1 and hook.training_gates is None:
                    self._register_reset_hook(hook)
                hook.training_gates = [gate_by_call.get(call) for call in training_calls]

    def install_without_data(self, installer: GateInstaller) -> None:
        """Calls `installer` now if the first layer determines the input shape, and else at the model's first call."""
        root = unwrap_model(self.model)
        first_layer = next((m for m in root.modules() if isinstance(m, nn.Linear | nn.Conv2d | nn.Embedding)), None)
        inferred_run = None
        if (
            isinstance(first_layer, nn.Linear | nn.Conv2d)
            and not has_lazy_tensors(root)
            and PENDING_GATES_ATTRIBUTE not in vars(root)
        ):
            shape = (
                (first_layer.in_features,) if isinstance(first_layer, nn.Linear) else (first_layer.in_channels, 32, 32)
            )
            run = create_dry_run(root, first_layer.weight.new_zeros(2, *shape))
            with suppress(Exception), enter_inspection_mode(root):
                run()
                inferred_run = run
        if inferred_run is None:
            (vars(root).get(PENDING_GATES_ATTRIBUTE) or FirstCall(root)).installers.append(installer)
        else:
            installer(self.model, inferred_run)

    def create_zero_counts(self) -> dict[str, Tensor]:
        device = get_model_device(self.model)
        gates = self.get_named_gates()
        return {name: torch.zeros(gate.site.width, dtype=torch.int64, device=device) for name, gate in gates.items()}

    @contextmanager
    def count_activations(self) -> Iterator[dict[str, Tensor]]:
        """Counts positive outputs per unit, at every gate, in the passes run inside the block."""
        gates, counts = self.get_named_gates(), self.create_zero_counts()
        try:
            for name, gate in gates.items():
                gate.counts = counts[name]
            yield counts
        finally:
            for gate in gates.values():
                gate.counts = None


def _identify_calls(graph: DataflowGraph, module: str) -> list[tuple[Any, ...]]:
    """Identifies each call of `module` by its source layers and by the number of earlier calls with those sources."""
    occurrences: Counter[tuple[str, ...]] = Counter()
    calls = []
    for index in range(graph.call_counts[module]):
        node = graph.outputs[module, index]
        source_weights = tuple(name for source in (node.sources if node else []) for name in source.weight_names)
        calls.append((source_weights, occurrences[source_weights]))
        occurrences[source_weights] += 1
    return calls


# Pickled models refer to these two functions by name.
def refuse_scripting() -> NoReturn:
    raise ValueError("torch.jit.script cannot compile a model's gates. Use torch.export or torch.jit.trace.")


def refuse_without_gates(*_: Any) -> NoReturn:
    raise ValueError(
        "This model's gates are not installed yet. Pass batch= to attach, or call the whole model once as model(x), "
        "before you export it or call a submodule."
    )


class FirstCall(Stored):
    """A hook that installs gates at the model's first call. Until then, calling one of its layers raises."""

    stored_fields = {"places": "installers", "_handle": "_handle", "_refusals": "_guard_handles"}
    _guard_handles: Sequence[RemovableHandle] = ()

    def __init__(self, model: nn.Module) -> None:
        self.installers: list[GateInstaller] = []
        self._handle = model.register_forward_pre_hook(self, with_kwargs=True, prepend=True)
        modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
        layers = [module for module in modules if module is not model and list(module.parameters(recurse=False))]
        self._guard_handles = [layer.register_forward_pre_hook(refuse_without_gates) for layer in layers]
        vars(model).update({PENDING_GATES_ATTRIBUTE: self, _PREPARE_SCRIPTABLE_ATTRIBUTE: refuse_scripting})

    @torch.compiler.disable
    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            refuse_without_gates()
        for handle in (self._handle, *self._guard_handles):
            handle.remove()
        del vars(model)[PENDING_GATES_ATTRIBUTE]
        try:
            for installer in self.installers:
                installer(model, create_dry_run(model, args, **kwargs))
        except BaseException:
            FirstCall(model).installers = self.installers  # never fall back to serving the model without its gates
            raise
