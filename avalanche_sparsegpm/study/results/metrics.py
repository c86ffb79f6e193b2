"""Continual-learning metrics. `matrix[t][i]` is the accuracy on task i after training task t."""

from collections.abc import Sequence
from statistics import fmean

Matrix = Sequence[Sequence[float | None]]


def _get_accuracy(matrix: Matrix, stage: int, task: int) -> float:
    value = matrix[stage][task] if task < len(matrix[stage]) else None
    if value is None:
        raise ValueError(f"Task {task} was not evaluated after task {stage % len(matrix)}.")
    return value


def is_fully_evaluated(matrix: Matrix) -> bool:
    """Whether every earlier task was evaluated after each task."""
    return not any(None in scores for scores in matrix)


def _is_joint(matrix: Matrix) -> bool:
    return len(matrix) < len(matrix[-1])


def compute_final_accuracy(matrix: Matrix) -> float:
    """ACC: the mean accuracy over all tasks at the end."""
    return fmean(_get_accuracy(matrix, -1, task) for task in range(max(len(matrix), len(matrix[-1]))))


def compute_backward_transfer(matrix: Matrix) -> float | None:
    """BWT: the mean accuracy change on earlier tasks since each was trained. None if there are none."""
    changes = [_get_accuracy(matrix, -1, task) - _get_accuracy(matrix, task, task) for task in range(len(matrix) - 1)]
    return fmean(changes) if changes else None


def compute_forgetting(matrix: Matrix) -> float | None:
    """The mean accuracy drop of earlier tasks from their maximum before the last task (Chaudhry et al., 2018)."""
    last = len(matrix) - 1
    if last == 0 or not is_fully_evaluated(matrix):
        return None
    best = [max(_get_accuracy(matrix, stage, task) for stage in range(task, last)) for task in range(last)]
    return fmean(best[task] - _get_accuracy(matrix, last, task) for task in range(last))


def compute_accuracy_curve(matrix: Matrix) -> list[float]:
    """After each task, the mean accuracy on the tasks seen so far."""
    return [compute_final_accuracy(matrix[: stage + 1]) for stage in range(len(matrix))]


def compute_incremental_accuracy(matrix: Matrix) -> float | None:
    """The mean of `compute_accuracy_curve` (Rebuffi et al., 2017)."""
    return fmean(compute_accuracy_curve(matrix)) if is_fully_evaluated(matrix) and not _is_joint(matrix) else None


def compute_learning_accuracy(matrix: Matrix) -> float | None:
    """The mean accuracy on each task immediately after training it."""
    return None if _is_joint(matrix) else fmean(_get_accuracy(matrix, task, task) for task in range(len(matrix)))


def compute_forward_transfer(before_training: Sequence[float], untrained: Sequence[float]) -> float | None:
    """FWT: the mean gain over the initial model on later tasks before their training (Lopez-Paz and Ranzato, 2017)."""
    gains = [before - initial for before, initial in zip(before_training, untrained, strict=True)]
    return fmean(gains) if gains else None
