"""Online streams, where a task spans several experiences or has no boundaries."""

import pytest
from avalanche.benchmarks.scenarios.online import OnlineCLExperience, split_online_stream

from avalanche_sparsegpm import GPMPlugin, HeterogeneousDropoutPlugin, IHTPlugin, KWinnersPlugin
from tests.helpers import (
    HookPlugin,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_outputs,
    compute_relative_error,
    count_nonzero_weights,
    make_random_tasks,
)


@pytest.mark.parametrize("chunk_size", [2, 4])
@pytest.mark.parametrize("boundaries", [False, True])
def test_online_stream_updates_memory_once_per_task(chunk_size, boundaries):
    model, tasks, gpm = build_mlp(), make_random_tasks(), GPMPlugin(threshold=1)
    k_winners = KWinnersPlugin(k=4)
    strategy = build_strategy(model, [gpm, k_winners], train_epochs=1)
    reference_outputs = []
    for task_count, experience in enumerate(build_benchmark(tasks).train_stream, start=1):
        for chunk in split_online_stream([experience], chunk_size, access_task_boundaries=boundaries):
            assert gpm.memory.experiences == task_count - 1
            strategy.train(chunk)
        assert gpm.memory.experiences == task_count
        reference_outputs.append(compute_outputs(model, tasks[0][0]))
    assert compute_relative_error(reference_outputs[-1], reference_outputs[0]) < 1e-4
    assert gpm.memory.summary()["0"]["rank"] == 18
    assert k_winners.counts["1"].sum() == 4 * 18


TASKS = make_random_tasks()


def split_tasks_into_chunks():
    return [
        list(split_online_stream([experience], 2, shuffle=False)) for experience in build_benchmark(TASKS).train_stream
    ]


def make_online_strategy(sparse):
    plugins = [GPMPlugin(threshold=1), HeterogeneousDropoutPlugin(alpha=0.1), *[IHTPlugin(nonzeros=1500)] * sparse]
    return build_strategy(build_mlp(), plugins, train_epochs=2), plugins[0]


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "second_task_slice",
    [slice(0, 2), slice(1, 3), slice(1, 2), slice(0, 3, 2)],
    ids=["no_end", "no_start", "neither", "no_middle"],
)
@pytest.mark.parametrize("third_task_slice", [slice(0, 3), slice(1, 3)], ids=["complete", "late_start"])
def test_task_with_skipped_chunks_is_protected(second_task_slice, third_task_slice, sparse):
    (strategy, gpm), chunks = make_online_strategy(sparse), split_tasks_into_chunks()
    strategy.train(chunks[0])
    first_task_outputs = compute_outputs(strategy.model, TASKS[0][0])
    strategy.train(chunks[1][second_task_slice])
    strategy.train(chunks[2][third_task_slice][0])
    assert gpm.memory.experiences == 2
    second_task_outputs = compute_outputs(strategy.model, TASKS[1][0])
    strategy.train(chunks[2][third_task_slice][1:])
    assert (
        gpm.memory.experiences == 3 - third_task_slice.start
    )  # Avalanche does not mark the end of a task that divides evenly
    # With thresholding, protection is exact only after a task has ended.
    assert compute_relative_error(compute_outputs(strategy.model, TASKS[0][0]), first_task_outputs) < (
        1e-2 if sparse and third_task_slice.start else 1e-4
    )
    assert compute_relative_error(compute_outputs(strategy.model, TASKS[1][0]), second_task_outputs) < (
        1e-2 if sparse else 1e-4
    )
    assert not sparse or count_nonzero_weights(strategy.model) <= 1500


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("failing_index", range(3))
@pytest.mark.parametrize("resume", ["same chunk", "next chunk", "same task"])
@pytest.mark.parametrize("hook", ["after_backward", "after_training_exp"])
def test_interrupted_task_is_protected_after_resuming(hook, resume, failing_index, sparse):
    (strategy, gpm), chunks = make_online_strategy(sparse), split_tasks_into_chunks()
    strategy.train(chunks[0] + chunks[1][:failing_index])
    strategy.plugins.insert(1, HookPlugin(**{hook: lambda _: 1 / 0}))
    with pytest.raises(ZeroDivisionError):
        strategy.train(chunks[1][failing_index])
    del strategy.plugins[1]
    first_task_outputs = compute_outputs(strategy.model, TASKS[0][0])
    start = {"same chunk": failing_index, "next chunk": failing_index + 1, "same task": 0}[resume]
    strategy.train(chunks[1][start:])
    second_task_outputs = compute_outputs(strategy.model, TASKS[1][0])
    ended_before = hook == "after_training_exp" and failing_index == 2 and resume != "next chunk"
    strategy.train(chunks[2])
    assert gpm.memory.experiences == 3 + ended_before
    assert compute_relative_error(compute_outputs(strategy.model, TASKS[0][0]), first_task_outputs) < 1e-4
    assert compute_relative_error(compute_outputs(strategy.model, TASKS[1][0]), second_task_outputs) < 1e-4


def test_update_every_sets_sample_interval_without_task_boundaries():
    gpm, dropout = GPMPlugin(threshold=1, update_every=6), HeterogeneousDropoutPlugin(alpha=0.1, update_every=9)
    strategy, updates = build_strategy(build_mlp(), [gpm, dropout]), []
    experiences = build_benchmark(TASKS).train_stream
    for index, chunk in enumerate(split_online_stream(experiences, 3, shuffle=False)):
        chunk = OnlineCLExperience(dataset=chunk.dataset, origin_experience=None)
        chunk.current_experience, chunk.origin_stream = index, experiences
        strategy.train(chunk)
        updates.append((gpm.memory.experiences, bool(dropout.counts)))
        if index == 1:
            reference_outputs = compute_outputs(strategy.model, TASKS[0][0])
    assert updates == [(0, False), (1, False), (1, True), (2, True), (2, True), (3, True)]
    assert compute_relative_error(compute_outputs(strategy.model, TASKS[0][0]), reference_outputs) < 1e-4
