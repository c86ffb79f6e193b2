"""Distinguishes the protected model, even after edits, from a different model."""

import copy
import statistics
import weakref
from collections.abc import Mapping, Set
from typing import Any

from torch import Tensor, nn

from ..linalg.weight_fingerprint import (
    WeightFingerprint,
    compare_fingerprints,
    compute_fingerprints,
    compute_row_fingerprints,
    has_common_row,
)
from .model_inspection import get_named_parameters, is_quantized

_MIN_MEAN_COSINE = 0.25  # unrelated weights give 0 ± 0.1, and pruning 95% of each layer gives 0.38


class ModelFingerprint:
    """Random-projection fingerprints of a model's weight matrices, as last accepted and before any training."""

    # A fingerprint per row of each head. Other code may rewrite most rows of a head, for classes not yet trained.
    _head_rows: Mapping[str, Tensor] = {}
    _is_training = False  # training has begun since the weights were accepted, so any difference may be due to it

    def __init__(self) -> None:
        self._accepted: dict[str, WeightFingerprint] = {}
        self._untrained: dict[str, WeightFingerprint] = {}
        self._weight_references: list[weakref.ref[Tensor]] = []

    def record_untrained_weights(self, model: nn.Module) -> None:
        if not self._untrained:
            self._untrained = compute_fingerprints(_get_weight_matrices(model))

    @property
    def head_names(self) -> Set[str]:
        """The weights that have been the last layer of a captured pass."""
        return self._head_rows.keys()

    def accept_weights(self, model: nn.Module, protected: Mapping[str, Any], head: str | None = None) -> None:
        """Fingerprints the weights named in `protected`, and adds `head` to `head_names`."""
        self.accept_edited_weights(model, protected)
        weights = _get_weight_matrices(model)
        if heads := [name for name in self._accepted if name == head or name in self._head_rows]:
            self._head_rows = {**self._head_rows, **{name: compute_row_fingerprints(weights[name]) for name in heads}}

    def accept_edited_weights(self, model: nn.Module, protected: Mapping[str, Any]) -> None:
        """Keeps the fingerprints of the trained head's rows, which a closed-form head restores before training."""
        weights = {name: weight for name, weight in _get_weight_matrices(model).items() if name in protected}
        self._accepted = compute_fingerprints(weights)
        vars(self).pop("_is_training", None)
        self.track_parameters(model)

    def mark_training_started(self) -> None:
        if self._head_rows:
            self._is_training = True

    def find_unrelated_weights(self, weights: Mapping[str, Tensor]) -> set[str]:
        """Returns the names of the `weights` that have been replaced or reinitialized since they were accepted."""
        if not self._head_rows:  # a state of release 0.2.0 cannot distinguish a replaced head from one with new rows
            return set()
        unrelated = set()
        for name in weights.keys() & self._accepted.keys() & _select_matrices(weights).keys():
            weight, fingerprint = weights[name], self._accepted[name]
            similarity = fingerprint.compare_tensor(weight)
            if similarity is None:
                is_unrelated = list(weight.shape) != fingerprint.shape and bool(weight.isfinite().all())
            else:
                is_unrelated = not self._is_training and similarity.cosine < fingerprint.get_chance_cosine()
            if is_unrelated and not (name in self._head_rows and has_common_row(self._head_rows[name], weight)):
                unrelated.add(name)
        return unrelated

    def track_parameters(self, model: nn.Module) -> None:
        """Keeps weak references to the weight tensors, so that changes to them count as user edits."""
        self._weight_references = [weakref.ref(weight) for weight in _get_weight_matrices(model).values()]

    def rename_weights(self, names: Mapping[str, str], removed: Set[str] = frozenset()) -> "ModelFingerprint":
        def rename_keys(table: Mapping[str, Any]) -> dict[str, Any]:
            return {names.get(name, name): value for name, value in table.items() if name not in removed}

        renamed = copy.copy(self)
        renamed._accepted, renamed._untrained = rename_keys(self._accepted), rename_keys(self._untrained)
        renamed._head_rows = rename_keys(self._head_rows)
        return renamed

    def copy_weights(self, sources: Mapping[str, str]) -> "ModelFingerprint":
        """Returns a fingerprint in which each key of `sources` has the entries of its value."""

        def extend_table(table: Mapping[str, Any]) -> dict[str, Any]:
            return {**table, **{name: table[source] for name, source in sources.items() if source in table}}

        extended = copy.copy(self)
        extended._accepted, extended._head_rows = extend_table(self._accepted), extend_table(self._head_rows)
        return extended

    def check_model(self, model: nn.Module, ignored: Set[str] = frozenset()) -> None:
        """Raises `ValueError` if the weights of `model`, apart from `ignored`, are those of another model."""
        weights = {name: weight for name, weight in _get_weight_matrices(model).items() if name not in ignored}
        trainable = {name: weight for name, weight in weights.items() if weight.requires_grad}
        if trainable.keys() <= self.head_names:  # a frozen backbone identifies the model
            trainable = {}
        similarities = compare_fingerprints(self._accepted, trainable) or compare_fingerprints(self._accepted, weights)
        changed = {name: weights[name] for name, similarity in similarities.items() if not similarity.is_equal}
        if 2 * len(changed) <= len(similarities):
            return
        tracked_ids = {id(reference()) for reference in self._weight_references}
        untrained = [similarity.is_equal for similarity in compare_fingerprints(self._untrained, changed).values()]
        if untrained and all(untrained):
            cause = "its weights equal their values before any training"
        elif statistics.fmean(similarity.cosine for similarity in similarities.values()) < _MIN_MEAN_COSINE:
            cause = "its weights are unrelated to the protected ones"
        elif not any(id(weight) in tracked_ids for weight in weights.values()):
            cause = "it is another object, with different weights"
        else:
            return
        raise ValueError(
            f"This is not the model that the memory protects: {cause}. The memory would only restrict its updates. "
            "For a new model, use a new plugin or memory, or call its reset(). If these weights are an edit "
            "of the protected ones, call its accept(model)."
        )

    def state_dict(self) -> dict[str, Any]:
        tables = {"latest": self._accepted, "untrained": self._untrained}
        state = {key: {name: list(fingerprint) for name, fingerprint in table.items()} for key, table in tables.items()}
        return state | ({"heads": dict(self._head_rows), "training": self._is_training} if self._head_rows else {})

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "ModelFingerprint":
        model_fingerprint = cls()
        model_fingerprint._accepted = {
            name: WeightFingerprint(*fingerprint) for name, fingerprint in state["latest"].items()
        }
        model_fingerprint._untrained = {
            name: WeightFingerprint(*fingerprint) for name, fingerprint in state["untrained"].items()
        }
        if "heads" in state:
            model_fingerprint._head_rows, model_fingerprint._is_training = (
                dict(state["heads"]),
                bool(state.get("training")),
            )
        return model_fingerprint


def _select_matrices(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: t for name, t in tensors.items() if not (nn.parameter.is_lazy(t) or is_quantized(t)) and t.dim() > 1}


def _get_weight_matrices(model: nn.Module) -> dict[str, Tensor]:
    return _select_matrices(get_named_parameters(model))
