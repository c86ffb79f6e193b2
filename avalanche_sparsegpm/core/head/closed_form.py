"""The closed-form head, for any torch training loop."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ...argument_validation import validate_integer
from ...formats.pickle_support import Stored
from ...formats.state_utils import copy_to_cpu, report_corrupt_state
from ...formats.versions import create_header, read_versioned_state
from ..constraints.base import overlay_saved_values
from ..distillation.distillation import Distillation
from ..distributed import DistributedGroup
from ..linalg.covariance import require_finite
from ..linalg.validation import require_condition, require_shape
from ..objective import Objective
from ..precision import use_full_precision
from ..tracing.forward_pass import Forward, create_default_forward, enter_inspection_mode, initialize_lazy_model
from ..tracing.model_fingerprint import ModelFingerprint
from ..tracing.model_inspection import get_named_modules, get_named_parameters, unwrap_model
from ..user_warnings import WarningRegistry
from ..weight_snapshot import snapshot_weights
from .feature_extraction import LabelGetter, extract_features, get_batch_labels
from .head_detection import find_head, validate_head_size
from .head_matrix import is_untrained, read_head, write_head
from .head_update import HeadData, HeadUpdate, collect_head_data, compute_head_update, extract_reference_features
from .linear_probe import fit_new_rows, has_unconverged_statistics
from .sufficient_statistics import STORED_KEYS, SufficientStatistics

_FORMAT = "closed-form head"
_STATE_KEYS = ("experiences", "layer", "sums", "solved", "trained", "identity", "pretrained", "unit_weights")
_EDIT_TOLERANCE = 0.02  # a relative difference that storage in half precision does not exceed
_UNRELATED_ROW_COSINE = 0.7
NO_HEAD_MESSAGE = (
    "The closed-form head needs a classifier with one class and one row of logits per sample, which come from one "
    "trainable Linear layer."
)


class ClosedFormHead(Stored):
    """Solves a classifier's last layer on all data so far, from sufficient statistics.

    Call `begin` before training on each task, and `update` after it. In between the model trains its own
    head. After `update` it holds the solved one.

    The state reveals the features' covariance, and their mean for each class that has had at least five samples in
    one task. This is not differential privacy.

    Args:
        discriminant: Use linear discriminant analysis instead of ridge regression. It needs the same statistics and
            is more accurate with many classes.

    Attributes:
        experiences: The number of tasks that have been added.
        layer: The name of the head, once it has been found.
        figures: The last solution's ridge and logit scale, and the trained head's share of the logits.
    """

    stored_fields = {"discriminant": "discriminant", "figures": "figures", "_start": "_snapshot"}
    not_stored = (
        *("experiences", "layer", "statistics", "fingerprint", "_solved_rows", "_trained_rows"),
        *("_is_pretrained", "_has_unit_weights", "_warnings"),
    )

    def __init__(self, *, discriminant: bool = False) -> None:
        self.discriminant = discriminant
        self.reset()

    def reset(self) -> None:
        """Clears the state, for use with a new model."""
        self.experiences = 0
        self.layer: str | None = None
        self.statistics: SufficientStatistics | None = None
        self.fingerprint = ModelFingerprint()
        self.figures: dict[str, float] = {}
        self._solved_rows: Tensor | None = None
        self._trained_rows: Tensor | None = None  # kept while the model holds the solved head
        self._snapshot: dict[str, Tensor] | None = None  # the weights at `begin`, kept while a task is trained
        self._is_pretrained = False
        self._has_unit_weights = False  # the statistics weigh each class of each task as one sample
        self._warnings = WarningRegistry()

    def accept(self, model: nn.Module) -> None:
        """Accepts `model` as the one that the statistics describe, regardless of changes to its weights.

        Args:
            model: The same network, with weights that you have edited.

        Raises:
            ValueError: Its head does not match the statistics.
        """
        if self.experiences:
            self._get_head(model)
            names = get_named_parameters(model).keys() - self.parameter_names
            self.fingerprint.accept_weights(model, dict.fromkeys(names))

    @property
    def parameter_names(self) -> set[str]:
        return set() if self.layer is None else {f"{self.layer}.{part}".lstrip(".") for part in ("weight", "bias")}

    @property
    def in_progress(self) -> bool:
        """Whether `begin` has been called and `update` has not."""
        return self._snapshot is not None

    @property
    def has_unlabelled_classes(self) -> bool:
        """Whether it keeps the rows of a pretrained head, for classes that have had no labels."""
        return self.statistics is not None and self.statistics.has_unlabelled_classes

    @property
    def has_labels(self) -> bool:
        """Until it has seen labels, the model may turn out to be no classifier."""
        return self.statistics is not None and bool(self.statistics.labelled_counts.any())

    @property
    def is_installed(self) -> bool:
        """Whether the model holds the solved head."""
        return self._trained_rows is not None

    def _get_head(self, model: nn.Module) -> nn.Linear:
        head = get_named_modules(model).get(self.layer or "")
        if isinstance(head, nn.Linear) and self.statistics is not None:
            width, class_count = self.statistics.class_sums.shape
            if head.in_features + (head.bias is not None) == width and head.out_features >= class_count:
                return head
        raise ValueError(
            f"The closed-form head does not match this model: '{self.layer}' is missing or has another shape. "
            "Use the model that it was created with, or call reset()."
        )

    def is_replaced(self, model: nn.Module) -> bool:
        """Whether the user has put in a head with fewer outputs, or one unrelated to the solved and trained heads."""
        head = get_named_modules(model).get(self.layer or "")
        if not isinstance(head, nn.Linear) or self._solved_rows is None or self._trained_rows is None:
            return False
        rows = read_head(head)[: len(self._solved_rows), : head.in_features]
        if len(rows) < len(self._solved_rows):
            return True
        known_heads = [
            known[: len(rows), : head.in_features].to(rows) for known in (self._solved_rows, self._trained_rows)
        ]
        return all(
            known.shape == rows.shape and torch.cosine_similarity(known, rows).max() < _UNRELATED_ROW_COSINE
            for known in known_heads
        )

    def check_model(self, model: nn.Module) -> None:
        """Raises a `ValueError` if the statistics describe another model."""
        if self.experiences:
            self._get_head(model)
            self.fingerprint.check_model(model)

    def install_solved_head(self, model: nn.Module) -> None:
        """Writes the solved head into the model, and keeps the trained one."""
        if self._solved_rows is not None and self._trained_rows is None:
            head = self._get_head(model)
            self._trained_rows = read_head(head).clone()
            write_head(head, self._solved_rows)

    def restore_trained_head(self, model: nn.Module) -> None:
        """Writes the trained head back, unless the user has replaced the solved one."""
        if self._solved_rows is None or self._trained_rows is None:
            return
        head = self._get_head(model)
        rows = read_head(head)[: len(self._solved_rows)]
        if (rows - self._solved_rows.to(rows)).norm() <= _EDIT_TOLERANCE * rows.norm():
            write_head(head, self._trained_rows)
        else:
            self._solved_rows = rows.to(self._solved_rows, copy=True)
        self._trained_rows = None

    def begin(self, model: nn.Module) -> None:
        """Prepares the model for training on a task. A task that was interrupted continues.

        Args:
            model: A classifier with one head.

        Raises:
            ValueError: The statistics describe another model.
        """
        if self.in_progress:
            self.restore_trained_head(model)
            return
        self.check_model(model)
        self.restore_trained_head(model)
        statistics = self.statistics
        if statistics is not None and statistics.class_counts.any() and not self._keeps_unseen_rows:
            # Training has lowered the logits of future classes. Raising them by training would distort the features.
            head, is_seen = self._get_head(model), statistics.class_counts.cpu() > 0
            rows = read_head(head)[: len(is_seen)].clone()
            rows[~is_seen] = rows[is_seen].mean(0)
            write_head(head, rows)
        self._snapshot = snapshot_weights(model)

    @property
    def _keeps_unseen_rows(self) -> bool:
        return self._is_pretrained or self.has_unlabelled_classes

    def probe(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        *,
        forward: Forward | None = None,
        labels: LabelGetter = get_batch_labels,
        distillation: Distillation | None = None,
    ) -> None:
        """After `begin`, fits the rows of the task's new classes by linear probing, so that the features drift less.

        It does nothing while batch normalization has seen too few batches, because the features in eval mode then
        differ from those that training will see.

        Args:
            model: The model, whose head is changed in place.
            batches: As for `update`. A few hundred samples suffice.
            forward: As for `update`.
            labels: As for `update`.
            distillation: It supplies samples of the old data, on which the new rows should not win.
        """
        if self.statistics is None or not self.statistics.class_counts.any() or has_unconverged_statistics(model):
            return
        head = self._get_head(model)
        forward = forward or create_default_forward(model)
        features = extract_features(model, head, batches, forward, labels, {})
        features = features.select_rows((features.labels >= 0) & (features.labels < head.out_features))
        rows, batch_labels = read_head(head).clone(), features.labels.to(head.weight.device)
        known_classes = self.statistics.find_known_classes().to(batch_labels)
        new_classes = batch_labels[~torch.isin(batch_labels, known_classes)].unique()
        if len(new_classes):
            inputs, data = features.current, HeadData(batches, forward, distillation=distillation)
            if (old := extract_reference_features(model, head, data, {}, len(inputs)).features) is not None:
                old = old.select_rows(torch.isin(old.labels, known_classes.to(old.labels)))
                inputs, batch_labels = (
                    torch.cat([inputs, old.current]),
                    torch.cat([batch_labels, old.labels.to(batch_labels)]),
                )
            with use_full_precision(head.weight.device.type):
                rows = fit_new_rows(rows, new_classes, known_classes, inputs, batch_labels, head.in_features)
        write_head(head, DistributedGroup(model).broadcast_object(rows.cpu()))

    def update(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        *,
        forward: Forward | None = None,
        labels: LabelGetter = get_batch_labels,
        distillation: Distillation | None = None,
    ) -> None:
        """Adds a task, and writes the solved head into the model. On any error the statistics are unchanged.

        Args:
            model: The model, as trained on the task.
            batches: A list or loader of (x, y), or of mappings with "labels". Without labels, the head's rows are
                kept until their classes get labels, unless the head is untrained.
            forward: Runs the model on a batch, for batches of any other type.
            labels: Returns the labels of the batch that has just been run.
            distillation: Before its own `update`, it supplies samples of the old data and the loss's class weights.

        Raises:
            ValueError: The model is no single-head classifier, there are no samples, values are not finite,
                or the statistics describe another model.
        """
        objective = distillation.objective if distillation is not None and distillation.in_progress else None
        self.add_task(model, HeadData(batches, forward, labels, objective, distillation))
        self.install_solved_head(model)

    def compute_update(self, model: nn.Module, data: HeadData) -> HeadUpdate | None:
        """Solves the head without changing the state. Returns None for an untrained head without labels."""
        data = data._replace(forward=data.forward or create_default_forward(model))
        group = DistributedGroup(model)
        group.broadcast_tensors(model.buffers())  # as DDP will before its next pass
        if not self.in_progress:
            self.check_model(model)
        layer = self._find_layer(model, data) if self.layer is None else self.layer
        head: Any = get_named_modules(model)[layer] if self.layer is None else self._get_head(model)
        features, reference = collect_head_data(model, head, data, self._snapshot or {}, self.statistics)
        rows, is_pretrained = read_head(head), self._is_pretrained
        trained = rows if self._trained_rows is None else overlay_saved_values(rows, self._trained_rows)
        require_finite(trained, "The weights of the head")
        statistics = self.statistics
        if statistics is None:
            initial_features = features.current if features.previous is None else features.previous
            is_pretrained = not is_untrained(self._get_initial_rows(model, head), initial_features)
            if not features.is_labelled and not is_pretrained:
                return None
            statistics = SufficientStatistics.create_empty(features.current.shape[1], head.out_features)
        elif self._has_unit_weights:
            statistics = statistics.scale_weights(float(features.weights.sum()) / len(features.labels.unique()))
        kept = rows if self._solved_rows is None or self.is_installed else overlay_saved_values(rows, self._solved_rows)
        with use_full_precision(head.weight.device.type):
            update = compute_head_update(
                *(layer, head, statistics, features, reference, data.objective or Objective()),
                trained=trained,
                kept=kept,
                discriminant=self.discriminant,
                is_pretrained=is_pretrained,
            )
        return update._replace(rows=group.broadcast_object(update.rows))

    def _get_initial_rows(self, model: nn.Module, head: nn.Linear) -> Tensor:
        names = {id(parameter): name for name, parameter in unwrap_model(model).named_parameters()}
        parts = [
            (self._snapshot or {}).get(names[id(parameter)], parameter.detach()) for parameter in head.parameters()
        ]
        return torch.column_stack(parts)

    def add_task(self, model: nn.Module, data: HeadData) -> None:
        """As `update`, but leaves the trained head in the model."""
        update = self.compute_update(model, data)
        if update is None:
            return
        self.restore_trained_head(model)
        vars(self).update(  # atomic
            layer=update.layer,
            statistics=update.statistics,
            figures=update.metrics,
            experiences=self.experiences + 1,
            _solved_rows=update.rows,
            _is_pretrained=update.is_pretrained,
            _has_unit_weights=False,
            _snapshot=None,
        )
        self.accept(model)
        self._warnings.warn_once(
            "rare classes",
            "The closed-form head omits these classes until a task has at least 5 samples of them, because a "
            "statistic of fewer would reveal the samples: {}.",
            map(str, update.omitted_classes),
        )

    def cancel_task(self) -> None:
        """Ends a task that had no data."""
        self._snapshot = None

    def _find_layer(self, model: nn.Module, data: HeadData) -> str:
        if isinstance(data.batches, Iterator):
            raise ValueError("Pass the batches as a list or a loader, not as an iterator that can be read only once.")
        layer, forward = None, data.forward
        assert forward is not None
        with enter_inspection_mode(model):  # a loader draws random numbers
            first_batches = list(islice(data.batches, 1))
        if first_batches:
            initialize_lazy_model(model, lambda: forward(first_batches[0]))
            layer = find_head(model, lambda: forward(first_batches[0]))
        layer = next((name for name in DistributedGroup(model).all_gather_object(layer) if name is not None), None)
        if layer is None:
            raise ValueError(NO_HEAD_MESSAGE if first_batches else "There are no samples to solve the head on.")
        validate_head_size(layer, get_named_modules(model)[layer])
        return layer

    def _build_state(self) -> dict[str, Any]:
        statistics = None if self.statistics is None else dict(zip(STORED_KEYS, self.statistics, strict=True))
        values = (
            *(self.experiences, self.layer, statistics, self._solved_rows, self._trained_rows),
            *(self.fingerprint.state_dict(), self._is_pretrained, self._has_unit_weights),
        )
        return create_header(_FORMAT) | dict(zip(_STATE_KEYS, values, strict=True))

    def state_dict(self) -> dict[str, Any]:
        """Returns the statistics and both heads, as CPU tensors and plain values. Save it together with the model."""
        return copy_to_cpu(self._build_state())

    def load_state_dict(self, state: Mapping[str, Any], model: nn.Module | None = None) -> None:
        """Replaces the state.

        Args:
            state: From `state_dict`.
            model: A model to check the state against.

        Raises:
            ValueError: The state is corrupt, is from a newer release, or does not match `model`. Nothing is changed.
        """
        state, loaded = read_versioned_state(state, _FORMAT, _STATE_KEYS), type(self)(discriminant=self.discriminant)
        with report_corrupt_state(_FORMAT):
            loaded._assign_state(copy_to_cpu(state))
            loaded._validate_state()
        if model is not None and loaded.experiences:
            loaded._get_head(model)
        vars(self).update(vars(loaded))

    def _assign_state(self, state: Mapping[str, Any]) -> None:
        self.experiences, self.layer = validate_integer("experiences", state["experiences"], 0), state["layer"]
        sums = state["sums"]
        self.statistics = None if sums is None else SufficientStatistics(*(sums[key] for key in STORED_KEYS))
        self._solved_rows, self._trained_rows = state["solved"], state["trained"]
        self._is_pretrained, self._has_unit_weights = bool(state["pretrained"]), bool(state["unit_weights"])
        self.fingerprint, self._warnings = ModelFingerprint.from_state_dict(state["identity"]), WarningRegistry()

    def _validate_state(self) -> None:
        is_missing = [part is None for part in (self.layer, self.statistics, self._solved_rows)]
        require_condition(is_missing == [not self.experiences] * 3, "its parts do not agree with 'experiences'")
        if self.statistics is None or self._solved_rows is None:
            return
        width, class_count = self.statistics.class_sums.shape
        empty = SufficientStatistics.create_empty(width, class_count)
        for key, tensor, expected in zip(STORED_KEYS, self.statistics, empty, strict=True):
            require_shape(tensor, tuple(expected.shape), f"'{key}'")
            require_condition(tensor.dtype == expected.dtype, f"'{key}' has dtype {tensor.dtype}, not float64")
        heads = [rows for rows in (self._solved_rows, self._trained_rows) if rows is not None]
        has_valid_shapes = all(rows.shape[1:] == (width,) and len(rows) >= class_count for rows in heads)
        require_condition(has_valid_shapes, f"a head does not have {class_count} rows of width {width}")
        is_finite = all(tensor.isfinite().all() for tensor in [*self.statistics, *heads])
        require_condition(is_finite, "it has values that are not finite")
        require_condition(self.statistics.class_counts.min() >= 0, "'classes' has negative counts")

    def get_stored_attributes(self) -> dict[str, Any]:
        return super().get_stored_attributes() | {"state": self._build_state()}

    def restore_attributes(self, attributes: dict[str, Any]) -> None:
        self._assign_state(read_versioned_state(attributes.pop("state"), _FORMAT))
        super().restore_attributes(attributes)
