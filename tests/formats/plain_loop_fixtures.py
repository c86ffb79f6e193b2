"""Stored memories, gates and thresholds of plain torch loops, and checkpoints with a user-defined rule."""

import copy
import sys
from contextlib import nullcontext
from types import ModuleType
from unittest.mock import patch

import torch
from torch import nn

from avalanche_sparsegpm import (
    Combined,
    GPMPlugin,
    Hard,
    HardThreshold,
    HeterogeneousDropout,
    Kronecker,
    KWinners,
    ProjectionMemory,
    Ridge,
    Scaled,
    save_checkpoint,
)
from avalanche_sparsegpm.core.projection import memory_budget
from tests.helpers import (
    build_benchmark,
    build_mlp,
    build_strategy,
    flatten_weights,
    make_random_tasks,
    train_full_batch,
)

from .fixture_files import write_fixture

TASKS = make_random_tasks((6,), sample_count=30)
# Each is saved in the middle of its second task.
MEMORY_RULES = {
    "combined": lambda: Combined(Hard(0.5), Kronecker(3)),
    "norm-ridge": lambda: Ridge(1),
    "norm-kronecker": lambda: Kronecker(3),
    "truncated-ridge": lambda: Ridge(1),
    "truncated-kronecker": lambda: Kronecker(3),
    "lora-scaled": lambda: Scaled(0.9, 1),
    "lora-ridge": lambda: Ridge(1),
    "lora-kronecker": lambda: Kronecker(3),
}
USER_MODULE_NAME = "user_rules"
USER_RULE_SOURCE = """
import torch

from avalanche_sparsegpm import GainRule


class Power(GainRule):
    def __init__(self, exponent):
        self.exponent, self._update_count = exponent, 0

    def update(self, state, moment, context):
        self._update_count += 1
        return {"total": state.get("total", 0) + moment}

    def gains(self, state):
        eigenvalues, basis = torch.linalg.eigh(state["total"])
        return basis, 1 / (1 + self._update_count * eigenvalues.clamp(min=0) ** self.exponent)
"""


def build_model(name):
    torch.manual_seed(0)
    width = 24 if "truncated" in name else 8
    normalization = nn.LayerNorm(width) if "norm" in name else nn.Identity()
    model = nn.Sequential(nn.Linear(6, width), normalization, nn.Tanh(), nn.Linear(width, 3))
    if "lora" not in name:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["0", "3"]))


def build_optimizer(model):
    return torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 0.01)


def train_memory_until_save(name):
    model, memory = build_model(name), ProjectionMemory(MEMORY_RULES[name]())
    optimizer = build_optimizer(model)
    with memory.protecting(model, optimizer):
        train_full_batch(model, optimizer, TASKS[0])
    with patch.object(memory_budget, "_FULL_BASIS_ELEMENT_LIMIT", 1) if "truncated" in name else nullcontext():
        memory.update(model, [TASKS[0][0]], outputs_are_logits=True)
    with memory.protecting(model, optimizer) as constraints:
        train_full_batch(model, optimizer, TASKS[1], step_count=5)
        parts = {"model": model, "optimizer": optimizer, "memory": memory, "constraints": constraints}
        states = copy.deepcopy({key: part.state_dict() for key, part in parts.items()})
        pickled_memory = copy.deepcopy(memory)
        train_full_batch(model, optimizer, TASKS[1], step_count=5)
    return states | {"continued": train_last_task(model, memory, optimizer)}, pickled_memory


def train_last_task(model, memory, optimizer):
    torch.manual_seed(1)
    memory.update(model, [TASKS[1][0]], outputs_are_logits=True)
    with memory.protecting(model, optimizer):
        train_full_batch(model, optimizer, TASKS[2])
    return flatten_weights(model)


def build_sparse_loop():
    model, winners, dropout = build_mlp(6, 8), KWinners(fraction=0.5), HeterogeneousDropout(alpha=1)
    dropout.attach(winners.attach(model))
    return model, winners, dropout, HardThreshold(sparsity=0.3, per_layer=True)


def train_sparse_task(model, winners, dropout, threshold, task_index):
    torch.manual_seed(task_index)
    task, optimizer = TASKS[task_index], torch.optim.SGD(model.parameters(), 0.1)
    with threshold.thresholding(model, optimizer, task[0]):
        train_full_batch(model, optimizer, task)
    for method in (winners, dropout):
        method.update(model, [task[0]])
    return flatten_weights(model)


def create_user_module():
    """A class of an importable module is pickled by reference. dill pickles a class of a script by value."""
    module = ModuleType(USER_MODULE_NAME)
    exec(compile(USER_RULE_SOURCE, f"{USER_MODULE_NAME}.py", "exec"), vars(module))
    return module


def build_rule_strategy(rule):
    plugin = GPMPlugin(rule=rule)
    plugin.note = "set by the user"
    return build_strategy(build_mlp(6, 8), [plugin], train_epochs=1)


def train_experiences(strategy, indices):
    torch.manual_seed(1)
    strategy.train([build_benchmark(TASKS).train_stream[index] for index in indices])
    return flatten_weights(strategy.model)


def write_rule_checkpoint(name, rule):
    strategy = build_rule_strategy(rule)
    train_experiences(strategy, [0])
    write_fixture(f"{name}-checkpoint", strategy, save_checkpoint)
    return train_experiences(strategy, [1, 2])


def write_fixtures():
    memories = {}
    for name in MEMORY_RULES:
        states, memories[name] = train_memory_until_save(name)
        write_fixture(f"plain-{name}-states", states)
    write_fixture("plain-memories", memories)

    parts = build_sparse_loop()
    train_sparse_task(*parts, 0)
    write_fixture("plain-sparse-states", [part.state_dict() for part in parts[:3]])
    write_fixture("plain-sparse-objects", parts)
    expected = {"sparse": train_sparse_task(*parts, 1), "python": list(sys.version_info[:2])}

    expected["combined"] = write_rule_checkpoint("combined", MEMORY_RULES["combined"]())
    script_globals = {"__name__": "__main__"}
    exec(compile(USER_RULE_SOURCE, "script.py", "exec"), script_globals)
    expected["user-rule-by-value"] = write_rule_checkpoint("user-rule-by-value", script_globals["Power"](0.5))
    with patch.dict(sys.modules, {USER_MODULE_NAME: (module := create_user_module())}):
        expected["user-rule"] = write_rule_checkpoint("user-rule", module.Power(0.5))
    write_fixture("plain-expected", expected)
