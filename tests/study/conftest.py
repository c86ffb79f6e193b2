import pytest

from avalanche_sparsegpm.study import report
from avalanche_sparsegpm.study.run import training
from avalanche_sparsegpm.study.run.user_code import USER_CODE


@pytest.fixture(autouse=True)
def _skip_figures_and_unload_user_modules(monkeypatch, request):
    if "writes_tables_events_and_figures" not in request.node.name:  # drawing takes longer than these runs
        monkeypatch.setattr(report, "draw_figures", lambda *_: None)
    yield
    USER_CODE.unload_modules()


class TrainingSpy:
    """Counts the tasks trained in this process. `before_task(run, task)` may raise to interrupt a run."""

    def __init__(self):
        self.task_count, self.before_task = 0, lambda run, task: None

    def interrupt_at(self, task_index, error=KeyboardInterrupt):
        def raise_once(run, task):
            if task == task_index:
                self.before_task = lambda run, task: None
                raise error

        self.before_task = raise_once

    def pop_task_count(self):
        task_count, self.task_count = self.task_count, 0
        return task_count


@pytest.fixture
def training_spy(monkeypatch):
    spy, run_stage = TrainingSpy(), training.run_stage

    def run_counted_stage(strategy, run, streams, tasks):
        spy.before_task(run, tasks.start)
        spy.task_count += 1
        run_stage(strategy, run, streams, tasks)

    monkeypatch.setattr(training, "run_stage", run_counted_stage)
    return spy
