"""All private Avalanche names that the package uses, checked against version 0.6.0."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
from avalanche.benchmarks.utils import DataAttribute
from avalanche.benchmarks.utils.data_attribute import TaskLabels
from avalanche.benchmarks.utils.flat_data import ConstantSequence, FlatData
from avalanche.benchmarks.utils.utils import concat_datasets
from avalanche.training import JointTraining

from .strategy import Experience, Strategy

# Methods that `train` calls on the strategy for each experience, and for each minibatch.
TRAIN_EXPERIENCE = "_train_exp"
END_EXPERIENCE = "_after_training_exp"
END_ITERATION = "_after_training_iteration"

# Methods that never run between a backward pass and the next `zero_grad`.
METHODS_OUTSIDE_STEP = frozenset(
    {
        "train",
        "eval",
        "forward",
        "criterion",
        "make_optimizer",
        "model_adaptation",
        "make_train_dataloader",
        "make_eval_dataloader",
        "train_dataset_adaptation",
        "eval_dataset_adaptation",
        "_before_training",
        "_after_training",
        "_before_training_exp",
        "_before_training_epoch",
        "_after_training_epoch",
        END_EXPERIENCE,
    }
)

# Attributes with partly consumed iterators, which a strategy or plugin recreates on demand.
RECREATED_ITERATORS = ("replay_loader", "pos_neg_loaders", "iter_replay")

_MAX_SOURCE_RATIO = 8


def get_hook_method_name(hook: str) -> str:
    """Returns the name of the strategy method that calls `hook` on every plugin."""
    return f"_{hook}"


def move_minibatch_to_device(strategy: Any) -> None:
    strategy._unpack_minibatch()


def get_loss_function(strategy: Any) -> Callable[..., Any]:
    return strategy._criterion


def begin_experience(strategy: Any, experience: Experience) -> None:
    """Advances `strategy` to just before its first training step on `experience`."""
    strategy.experience, strategy._experiences = experience, [experience]
    strategy._before_training_exp()


def concatenate_training_datasets(strategy: Strategy) -> Any:
    """Returns the data of the current experience, or of all the experiences that `JointTraining` merges into it."""
    experiences = vars(strategy)["_experiences"] if isinstance(strategy, JointTraining) else [strategy.experience]
    datasets = [experience.dataset for experience in experiences]
    return datasets[0] if len(datasets) == 1 else concat_datasets(datasets)


def copy_with_dataset(experience: Any, dataset: Any) -> Experience:
    """Returns a shallow copy of `experience` with its dataset replaced by `dataset`."""
    copied_experience = copy(experience)
    copied_experience._dataset = dataset
    return copied_experience


def read_attribute_values(values: Any) -> np.ndarray:
    """Returns `np.asarray(list(values))`, without the Python calls per item that Avalanche's sequences make."""
    if type(values) in (DataAttribute, TaskLabels):
        return read_attribute_values(values.data)
    if type(values) is ConstantSequence and len(values):
        return np.repeat([values[0]], len(values), axis=0)
    # A subset of a much larger sequence is faster to read item by item.
    if type(values) is FlatData and 0 < sum(map(len, values._datasets)) <= _MAX_SOURCE_RATIO * len(values):
        array = np.concatenate([read_attribute_values(part) for part in values._datasets if len(part)])
        return array if values._indices is None else array[np.fromiter(values._indices, np.int64, len(values))]
    return np.asarray(list(values))


def shallow_copy_dataset(dataset: Any) -> Any:
    """Returns a dataset with the same samples and transforms, without iterating over its indices."""
    return dataset._shallow_clone_dataset()
