"""Trains two experiences with one of the package's plugins and one Avalanche class, and checks the invariant."""

import contextlib
import io
import traceback
import warnings

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import avalanche_forward
from avalanche.training import AR1
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_sparsegpm import (
    ClosedFormHeadPlugin,
    GPMPlugin,
    HeterogeneousDropoutPlugin,
    IHTPlugin,
    KWinnersPlugin,
    RetentionPlugin,
)
from avalanche_sparsegpm.core.layers import append_ones_column
from avalanche_sparsegpm.core.tracing.forward_pass import is_inspecting, iterate_tensors
from tests.helpers import HookPlugin, compute_relative_error, get_layer_matrix

from .avalanche_classes import CLASS_COUNT, INPUT_SIZE, WITH_TASK_LABELS, build_strategy, patch_avalanche

HOLDS, REFUSED, NEVER_CALLED = "holds", "refused", "never called"
SAMPLE_COUNT = 10  # per experience, so that each class has enough for a statistic


def make_benchmark(task_labels, sample_count=SAMPLE_COUNT):
    generator, y = torch.Generator().manual_seed(0), torch.arange(2 * sample_count) % CLASS_COUNT
    centers, noise = (torch.randn(count, INPUT_SIZE, generator=generator) for count in (CLASS_COUNT, len(y)))
    data = TensorDataset(centers[y] + 0.5 * noise, y)
    data.targets = data.tensors[1].tolist()
    return nc_benchmark(data, data, 2, task_labels=task_labels, shuffle=False)


@torch.no_grad()
def compute_training_outputs(model, experience):
    """Returns the outputs of the training head, also for a model that evaluates by class means."""
    x, _, tasks = experience.dataset.collate_fn(list(experience.dataset))
    model.eval()
    model.training = hasattr(model, "eval_classifier")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return next(iterate_tensors(avalanche_forward(model, x, tasks)))


def copy_parameters(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def has_changed_parameters(model, before):
    return any(name not in before or not torch.equal(p, before[name]) for name, p in model.named_parameters())


class Invariant:
    """A plugin, hooks that observe it, and a check that runs after each call to `train`."""

    def get_hooks(self):
        return {}

    def check_invariant(self, strategy, stream, experience_count):
        raise NotImplementedError


class FixedOutputsInvariant(Invariant):
    def __init__(self):
        self.plugin, self.experiences = GPMPlugin(threshold=1), []

    def get_hooks(self):
        return {"after_training_exp": lambda strategy: self.experiences.append(strategy.experience)}

    def check_invariant(self, strategy, stream, experience_count):
        ranks = [metrics["rank"] for metrics in self.plugin.memory.summary().values()]
        first = self.experiences[0]  # the data that was trained on: BiC holds out a validation split
        assert not ranks or max(ranks) >= len(first.dataset) * experience_count
        outputs = compute_training_outputs(strategy.model, first)[:, :2]  # a head may gain classes
        assert compute_relative_error(outputs, vars(self).setdefault("reference", outputs)) < 1e-4


class GateInvariant(Invariant):
    """Records each gate's nonzero mask in the training passes of the current experience."""

    in_forward = False

    def get_hooks(self):
        return {
            "before_training_exp": self.register_hooks,
            "before_forward": lambda _: setattr(self, "in_forward", True),
            "after_forward": lambda _: setattr(self, "in_forward", False),
        }

    def register_hooks(self, strategy):
        for handle in getattr(self, "handles", ()):
            handle.remove()
        self.active_masks, self.handles = {}, []
        calls_model_directly = isinstance(
            strategy, AR1
        )  # AR1 calls the model directly, with frozen layers in eval mode
        for name, gate in self.plugin.gates.items():
            gated_module = strategy.model.get_submodule(gate.site.module)

            def record_mask(module, _, output, name=name, gated_module=gated_module):
                is_training = module.training or (self.in_forward and not calls_model_directly)
                if module is gated_module and is_training and not is_inspecting():
                    self.active_masks.setdefault(name, []).append(output.detach() > 0)

            self.handles.append(gated_module.register_forward_hook(record_mask))


class KWinnersInvariant(GateInvariant):
    def __init__(self):
        self.plugin = KWinnersPlugin(k=4)

    def check_invariant(self, strategy, stream, experience_count):
        assert self.plugin.counts.keys() == self.plugin.gates.keys() != set()
        assert all(int(torch.cat(masks).sum(1).max()) <= 4 for masks in self.active_masks.values())
        assert self.active_masks or strategy.optimizer is None


class DropoutInvariant(GateInvariant):
    def __init__(self):
        self.plugin, self.most_active_units = HeterogeneousDropoutPlugin(alpha=12), {}

    def check_invariant(self, strategy, stream, experience_count):
        if strategy.optimizer is not None:  # a strategy without an optimizer has no training passes
            assert self.active_masks
            for name in self.most_active_units.keys() & self.active_masks.keys():
                assert not torch.cat(self.active_masks[name])[:, self.most_active_units[name]].any()
        assert any(counts.any() for counts in self.plugin.counts.values())
        self.most_active_units = {name: counts.argmax() for name, counts in self.plugin.counts.items()}


class BudgetInvariant(Invariant):
    def __init__(self):
        self.plugin = IHTPlugin(sparsity=0.5)

    def check_invariant(self, strategy, stream, experience_count):
        layers = [module for module in strategy.model.modules() if isinstance(module, nn.Linear)]
        tensors = [[*layer.parameters()] for layer in layers if layer.weight.requires_grad]
        assert tensors
        for parts in tensors:
            assert 2 * sum(int(part.count_nonzero()) for part in parts) <= sum(part.numel() for part in parts)


class SolvedHeadInvariant(Invariant):
    """The classes are well separated, so a head solved on all previous data classifies each experience."""

    def __init__(self):
        self.plugin, self.experiences = ClosedFormHeadPlugin(), []

    get_hooks = FixedOutputsInvariant.get_hooks

    def check_invariant(self, strategy, stream, experience_count):
        assert self.plugin.head.experiences == len(self.experiences)
        for experience in self.experiences:
            labels = torch.tensor(list(experience.dataset.targets))
            assert (compute_training_outputs(strategy.model, experience).argmax(1) == labels).float().mean() >= 0.75


class RetentionInvariant(SolvedHeadInvariant):
    """With a penalty of at least 1e6, updates to the first layer are nearly orthogonal to the old inputs."""

    def __init__(self):
        self.plugin, self.experiences = RetentionPlugin(strength=1e8), []

    def check_invariant(self, strategy, stream, experience_count):
        if self.plugin.head.layer is not None:
            super().check_invariant(strategy, stream, experience_count)
        assert self.plugin.memory.experiences == len(self.experiences)
        layer = next(module for module in strategy.model.modules() if isinstance(module, nn.Linear))
        weights = get_layer_matrix(layer)
        change = weights - vars(self).setdefault("reference", weights)
        old_inputs = append_ones_column(torch.stack([x for x, *_ in self.experiences[0].dataset])).double()
        # An unconstrained update would have over a third of its squared norm in the span of the old inputs.
        assert (change @ torch.linalg.qr(old_inputs.T)[0]).square().sum() <= 0.01 * change.square().sum()


INVARIANTS = {
    "Retention": RetentionInvariant,
    "Head": SolvedHeadInvariant,
    "GPM": FixedOutputsInvariant,
    "k-winners": KWinnersInvariant,
    "Dropout": DropoutInvariant,
    "Thresholding": BudgetInvariant,
}


def _is_explained_rejection(error):
    """Whether the package raised `error`, with one sentence for the cause and another for the remedy."""
    last_frame = traceback.extract_tb(error.__traceback__)[-1]
    return "avalanche_sparsegpm" in last_frame.filename and last_frame.line.startswith("raise") and ". " in str(error)


def compute_verdict(name, column):
    """Raises unless the invariant holds or training is rejected with an explanation before the first step."""
    torch.manual_seed(0)
    invariant, calls, learned = INVARIANTS[column](), [], False
    held_out_count = 4 * name.startswith("BiC")  # its validation split
    stream = make_benchmark(name in WITH_TASK_LABELS, SAMPLE_COUNT + held_out_count).train_stream
    with warnings.catch_warnings(record=True), contextlib.redirect_stdout(io.StringIO()), patch_avalanche():
        strategy = build_strategy(
            name, [invariant.plugin, HookPlugin(before_training=calls.append, **invariant.get_hooks())]
        )
        for experience_count, experiences in [(2, stream)] if name == "JointTraining" else enumerate(stream, start=1):
            before = copy_parameters(strategy.model)
            try:
                strategy.train(experiences)
            except ValueError as error:
                if not _is_explained_rejection(error) or strategy.clock.train_iterations:
                    raise
                return REFUSED
            if not calls:
                return NEVER_CALLED
            learned = learned or has_changed_parameters(strategy.model, before)
            invariant.check_invariant(strategy, stream, experience_count)
    assert learned or strategy.optimizer is None
    return HOLDS
