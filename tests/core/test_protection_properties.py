"""For random combinations of rule, optimizer, schedule and adapter, protection holds and reads change no bit."""

import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from avalanche_sparsegpm import Combined, Hard, Kronecker, Retention, Ridge
from tests.helpers import compute_outputs, flatten_weights

from .training_loops import LOOPS, NEW, PURE_READS, READS, build_protected_model, measure_drift

pytestmark = pytest.mark.slow

RULES = {
    "hard": partial(Hard, 1),
    "combined": lambda: Combined(Hard(1), Kronecker(3)),
    "ridge": partial(Ridge, 1000),
    "kronecker": partial(Kronecker, 3000),
    "retention": partial(Retention, 100),
}
SCHEDULES = {
    "constant": lambda step_index: 1.0,
    "warmup": lambda step_index: min(1.0, step_index / 5),
    "decay": lambda step_index: 0.95**step_index,
    "cyclic": lambda step_index: 1 - step_index % 7 / 7,
}


def train_model(rule, loop_name, schedule, adapter, step_count, *, reads=None, is_protected=True):
    """`reads` maps a step index to the names of a read before the backward pass and of two after the step."""
    model, memory = build_protected_model(RULES[rule](), adapter)
    loop = LOOPS[loop_name](model)
    optimizer = loop.optimizers[0]
    with memory.protecting(model, optimizer) if is_protected else nullcontext() as constraints:
        getattr(optimizer, "train", tuple)()
        for step_index in range(step_count):
            for member in loop.optimizers:
                for group in member.param_groups:
                    group["lr"] = member.defaults["lr"] * SCHEDULES[schedule](step_index)
            inner_read, *later_reads = (reads or {}).get(step_index, [None])
            loop.before_backward = partial(PURE_READS[inner_read], model) if inner_read else tuple
            loop.run_iteration()
            for name in later_reads:
                READS[name](model)
                constraints.state_dict()
    getattr(optimizer, "eval", tuple)()
    return model


@pytest.mark.parametrize("seed", range(3 * len(LOOPS)))
def test_protection_holds_and_reads_change_no_bit(seed):
    generator = random.Random(seed)
    rule, schedule = generator.choice(list(RULES)), generator.choice(list(SCHEDULES))
    loop_name, adapter = list(LOOPS)[seed % len(LOOPS)], generator.choice([None, "lora"])
    step_count = generator.randint(18, 26)
    reads = {
        step_index: [generator.choice(list(PURE_READS)), *generator.choices(list(READS), k=2)]
        for step_index in generator.sample(range(step_count), 4)
    }
    settings = (rule, loop_name, schedule, adapter, step_count)
    model, read_model = train_model(*settings), train_model(*settings, reads=reads)
    assert torch.equal(flatten_weights(read_model), flatten_weights(model)), (settings, reads)

    unprotected_drift = measure_drift(train_model(*settings, is_protected=False))
    assert unprotected_drift > 0.01, settings
    assert measure_drift(model) < (1e-4 if rule in ("hard", "combined") else 0.25 * unprotected_drift), settings
    initial_model = build_protected_model(RULES[rule]())[0]
    initial_loss, loss = (F.cross_entropy(compute_outputs(m, NEW[0]), NEW[1]) for m in (initial_model, model))
    assert loss < initial_loss, settings
