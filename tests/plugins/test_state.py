import io
import threading

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.checkpointing import maybe_load_checkpoint

from avalanche_sparsegpm import (
    GPMPlugin,
    Hard,
    HeterogeneousDropoutPlugin,
    IHTPlugin,
    Kronecker,
    KWinnersPlugin,
    Ridge,
    Scaled,
    save_checkpoint,
)

from ..helpers import (
    assert_same_state,
    build_benchmark,
    build_mlp,
    build_strategy,
    compute_outputs,
    flatten_weights,
    make_random_tasks,
    start_python,
    train_on_tasks,
    wait_for_success,
)
from . import resume_worker

RULES = [Hard(0.9), Scaled(0.9, 1), Ridge(1), Kronecker(10)]


def make_all_plugins(rule):
    return [
        GPMPlugin(rule=rule),
        KWinnersPlugin(k=8),
        HeterogeneousDropoutPlugin(alpha=1),
        IHTPlugin(sparsity=0.2),
    ]


def round_trip_state(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("rule", RULES)
def test_state_dicts_resume_training_in_new_plugins(rule):
    stream, model, plugins = build_benchmark(make_random_tasks()).train_stream, build_mlp(), make_all_plugins(rule)
    strategy = build_strategy(model, plugins)
    strategy.train(stream[:2])
    restored_model, new_plugins = build_mlp(seed=1), make_all_plugins(rule)
    restored_model.load_state_dict(model.state_dict())
    for new, old in zip(new_plugins, plugins, strict=True):
        new.load_state_dict(round_trip_state(old.state_dict()))
    for continued in (strategy, build_strategy(restored_model, new_plugins)):
        torch.manual_seed(3)
        continued.train(stream[2])
    assert torch.equal(flatten_weights(restored_model), flatten_weights(model))


@pytest.mark.parametrize("index", range(3))
def test_incompatible_state_is_rejected_atomically(index):
    mismatch_message = "not fit this model" if index == 0 else "counts do not match this model"
    plugin, other = make_all_plugins(Hard(0.9))[index], make_all_plugins(Hard(0.9))[index]
    train_on_tasks(build_mlp(), [plugin], make_random_tasks())
    train_on_tasks(build_mlp(hidden_size=16), [other], make_random_tasks())
    before = plugin.state_dict()
    for state, message in [
        (other.state_dict(), mismatch_message),
        (before | {"version": 99}, "format version 99"),
        ({key: before[key] for key in ("format", "version")}, "incomplete"),
        (IHTPlugin(nonzeros=1).state_dict(), "Expected a saved"),
        (build_mlp().state_dict(), "not a saved state"),
    ]:
        with pytest.raises(ValueError, match=message):
            plugin.load_state_dict(state)
    assert_same_state(plugin.state_dict(), before)

    unattached_plugin, model = make_all_plugins(Hard(0.9))[index], build_mlp()
    unattached_plugin.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match=mismatch_message):
        train_on_tasks(model, [unattached_plugin], make_random_tasks())
    assert torch.equal(flatten_weights(model), flatten_weights(build_mlp()))


def test_rejects_state_of_different_rule():
    with pytest.raises(ValueError, match="rule Ridge, not Hard"):
        GPMPlugin(threshold=0.9).load_state_dict(GPMPlugin(rule=Ridge(1)).state_dict())


@pytest.mark.slow
def test_runs_resumed_in_new_process_match_uninterrupted_runs(tmp_path):
    expected = {}
    for name in resume_worker.CASES:
        strategy, stream = resume_worker.make_strategy(name, tmp_path), resume_worker.make_train_stream()
        strategy.train(stream[:2])
        save_checkpoint(strategy, tmp_path / f"{name}.pt")
        strategy.train(stream[2:])
        expected[name] = flatten_weights(strategy.model)
    torch.save(strategy.model.state_dict(), tmp_path / "weights.pt")
    expected["inference"] = compute_outputs(strategy.model, resume_worker.POINTS)
    wait_for_success(start_python("-m", resume_worker.__name__, tmp_path))
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), expected, rtol=0, atol=0)


def test_checkpoint_between_online_chunks_resumes_exactly(tmp_path):
    chunks = list(split_online_stream(build_benchmark(make_random_tasks()).train_stream, 3))
    plugins = make_all_plugins(Hard(0.9))
    strategy = build_strategy(build_mlp(), plugins)
    strategy.train(chunks[:3])
    with pytest.raises(RuntimeError, match="Use save_checkpoint"):
        plugins[0].state_dict()
    save_checkpoint(strategy, tmp_path / "online.pt")
    strategy.train(chunks[3:])
    resumed, completed_count = maybe_load_checkpoint(build_strategy(build_mlp(), []), tmp_path / "online.pt")
    resumed.train(chunks[completed_count:])
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(strategy.model))


def test_failed_save_preserves_previous_file(tmp_path):
    strategy = train_on_tasks(build_mlp(), [GPMPlugin(threshold=0.9)], make_random_tasks())
    save_checkpoint(strategy, tmp_path / "run.pt")
    before = (tmp_path / "run.pt").read_bytes()
    strategy.unpicklable = (n for n in [threading.Lock()])
    with pytest.raises(TypeError, match="generator"):
        save_checkpoint(strategy, tmp_path / "run.pt")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
    assert not hasattr(torch.optim, "sgd")
