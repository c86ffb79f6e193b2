"""A sparsity budget, and its allocation to the layers of a model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from ...argument_validation import create_unknown_name_error, require_exactly_one, validate_integer, validate_number
from ...formats.pickle_support import Stored
from ..step_coordinator import coordinate_plain_loop, validate_optimizer
from ..tracing.dataflow_graph import DataflowGraph
from ..tracing.forward_pass import create_dry_run, extract_model_inputs
from ..tracing.model_inspection import (
    Patterns,
    are_same_tensors,
    get_layer_name,
    get_named_parameters,
    normalize_patterns,
    select_tensor_names,
    unwrap_model,
)
from .target_parameters import Target, TargetIndex
from .top_k_selection import ParameterGroup, TopKSelector

STRUCTURES = ("rows", "columns")


class LockedMaskSource(Protocol):
    """Supplies masks on demand, so that they are computed only when the budget is reallocated."""

    def get_locked_masks(self) -> Mapping[str, Tensor]:
        """By parameter name, the mask of entries that thresholding must not zero."""


class HardThreshold(Stored):
    """After each update, keeps the weights of largest magnitude and sets the others to zero.

    Pruned weights may become nonzero again. In a plain loop, train inside `thresholding`.

    Args:
        nonzeros: The maximum number of nonzero weights.
        sparsity: Instead of `nonzeros`: the minimum fraction of weights that are zero, in [0, 1).
        structure: "rows" keeps or prunes whole units or channels, and "columns" whole inputs, by their norm.
        layers: Shell-style patterns for the layers to threshold. By default every trainable one.
        per_layer: Whether each layer has a separate budget. The default is false with `nonzeros`, and true with
            `sparsity`, where a global top-k selection would zero the layers with the smallest initial weights.
        biases: Whether biases count towards the budget, and can be pruned.

    Raises:
        ValueError: Not exactly one of `nonzeros` and `sparsity` is given, or a setting is out of range.
    """

    stored_fields = {
        "nonzeros": "nonzeros",
        "sparsity": "sparsity",
        "layers": "layers",
        "per_layer": "per_layer",
        "structure": "structure",
        "biases": "biases",
    }

    def __init__(
        self,
        nonzeros: int | None = None,
        sparsity: float | None = None,
        structure: str | None = None,
        layers: Patterns | None = None,
        per_layer: bool | None = None,
        biases: bool = True,
    ) -> None:
        require_exactly_one(nonzeros=nonzeros, sparsity=sparsity)
        if structure is not None and structure not in STRUCTURES:
            raise create_unknown_name_error("structure", structure, STRUCTURES)
        self.nonzeros = None if nonzeros is None else validate_integer("nonzeros", nonzeros)
        self.sparsity = None if sparsity is None else validate_number("sparsity", sparsity, "[0, 1)")
        self.layers = None if layers is None else normalize_patterns(layers)
        self.per_layer = sparsity is not None if per_layer is None else per_layer
        self.structure, self.biases = structure, biases

    @contextmanager
    def thresholding(
        self, model: nn.Module, optimizer: Optimizer, batch: Any, *, released: float = 1.0
    ) -> Iterator["SparsityBudget"]:
        """Applies the threshold after every optimizer step inside this context.

        It nests with `ProjectionMemory.protecting` in either order. Weights that protected outputs
        depend on are then never pruned.

        Args:
            model: The model to threshold, in place.
            optimizer: The optimizer that trains it.
            batch: The model's input, or a batch from a loader, for the dry run that finds the layers.
            released: With a memory, the fraction of the budget that is available by the end of this task.

        Yields:
            The budget, whose `report()` counts the nonzeros of each layer.

        Raises:
            ValueError: The budget is infeasible for this model.
        """
        validate_optimizer(optimizer)
        run = create_dry_run(model, extract_model_inputs(unwrap_model(model), batch))
        budget = SparsityBudget(self, model, run, validate_number("released", released, "(0, 1]"))
        with coordinate_plain_loop(model, optimizer, budget=budget):
            yield budget

    def select_targets(self, model: nn.Module, target_index: TargetIndex | None = None) -> list[Target]:
        """Returns the matrices and kernels to threshold. A frozen one is included only if `layers` selects it."""
        parameters = get_named_parameters(model)
        if self.layers is None:
            selected_names = {name for name, parameter in parameters.items() if parameter.requires_grad}
        else:
            selected_names = select_tensor_names(model, self.layers, "layers=")
        targets = [
            target
            for target in (target_index or TargetIndex(model)).list_targets(model)
            if target.weight in selected_names
        ]
        if not targets:
            raise ValueError("There are no weight matrices to threshold. Check layers=.")
        return targets if self.biases else [target._replace(bias=None) for target in targets]

    def _create_groups(self, target: Target, parameters: Mapping[str, Tensor]) -> list[ParameterGroup]:
        names = [name for name in (target.weight, target.bias) if name is not None]
        tensors, layout = [parameters[name] for name in names], target.layout
        if self.structure is None:
            is_row_normalized = {target.weight: target.is_row_normalized}
            return [
                ParameterGroup([name], [parameters[name]], None, keeps_row_maximum=is_row_normalized.get(name, False))
                for name in names
            ]
        if self.structure == "columns":
            return [ParameterGroup([name], [parameters[name]], layout.input_axis) for name in names]
        if len(tensors) == 2 and len(tensors[1]) == tensors[0].shape[layout.output_axis]:
            return [ParameterGroup(names, tensors, layout.output_axis, is_output_axis=True)]
        return [ParameterGroup([name], [parameters[name]], layout.output_axis, is_output_axis=True) for name in names]

    def _compute_nonzero_limit(self, size: int) -> int:
        return self.nonzeros or math.floor((1 - (self.sparsity or 0)) * size + 1e-9)

    def _allocate_budget(self, layer_names: Sequence[str], sizes: Mapping[str, int], dense_layers: set[str]) -> int:
        """Returns the nonzero limit for the layers in `layer_names`."""
        size = sum(sizes[name] for name in layer_names)
        if not dense_layers or (self.per_layer and self.nonzeros):
            return self._compute_nonzero_limit(size)
        # Reserve the dense layers from the budget, and divide the remainder in proportion to layer size.
        total, reserved_count = sum(sizes.values()), sum(sizes[name] for name in dense_layers)
        return (self._compute_nonzero_limit(total) - reserved_count) * size // (total - reserved_count)

    def create_selectors(
        self,
        model: nn.Module,
        target_index: TargetIndex | None = None,
        *,
        locked: Mapping[str, Tensor] | None = None,
        released: float = 1.0,
    ) -> list[TopKSelector]:
        """Returns the selectors to apply after each update. Raises if the budget is infeasible.

        Args:
            locked: By parameter name, the mask of entries that must not be pruned.
            released: The fraction of the budget that is available so far.
        """
        target_index, parameters = target_index or TargetIndex(model), get_named_parameters(model)
        layer_groups = {
            target.weight: self._create_groups(target, parameters)
            for target in self.select_targets(model, target_index)
        }
        sizes = {name: sum(group.element_count for group in groups) for name, groups in layer_groups.items()}
        capacity = max(sizes.values()) if self.per_layer else sum(sizes.values())
        if self.nonzeros is not None and self.nonzeros > capacity:
            size_listing = ", ".join(f"{size} in '{get_layer_name(name)}'" for name, size in sizes.items())
            raise ValueError(
                f"nonzeros={self.nonzeros} exceeds the number of weights in the layers ({size_listing}). Lower it."
            )
        dense_layers: set[str] = set()
        if self.structure == "rows" and layer_groups.keys() - target_index.output_weights:
            dense_layers = target_index.output_weights & layer_groups.keys()  # pruning their rows would remove classes
        pruned_layers = [name for name in layer_groups if name not in dense_layers]
        selectors = []
        for layer_names in [[name] for name in pruned_layers] if self.per_layer else [pruned_layers]:
            budget = self._allocate_budget(layer_names, sizes, dense_layers)
            layer_listing = ", ".join(f"'{get_layer_name(name)}'" for name in layer_names)
            min_count = min(
                layer_groups[name][0].element_count // layer_groups[name][0].unit_count for name in layer_names
            )
            if budget < min_count:
                raise ValueError(
                    f"The budget leaves {max(budget, 0)} nonzeros for {layer_listing}, below the minimum "
                    f"of {min_count}. Raise nonzeros, lower sparsity, or choose other layers=."
                )
            members = [group for name in layer_names for group in layer_groups[name]]
            selector = TopKSelector(members, max(min_count, math.ceil(budget * released)), locked or {})
            if selector.reserved_count > budget:
                raise ValueError(
                    f"Protected data depend on {selector.reserved_count} weights of {layer_listing}, more than "
                    f"the budget of {budget}. Raise the budget, or threshold the model before protecting it."
                )
            selectors.append(selector)
        return selectors

    def report(self, model: nn.Module, survey: TargetIndex | None = None) -> dict[str, dict[str, float]]:
        """Counts a model's zeros.

        Args:
            model: The thresholded model.
            survey: Its layers, if a dry run has traced them.

        Returns:
            By layer, the fraction of zeros, and the numbers of all-zero rows and columns of the weight.
        """
        parameters, report = get_named_parameters(model), {}
        for target in self.select_targets(model, survey):
            tensors = [parameters[name] for name in (target.weight, target.bias) if name is not None]
            nonzero_mask = tensors[0].ne(0).reshape(*tensors[0].shape[:2], -1).any(2)
            nonzeros = sum(int(tensor.count_nonzero()) for tensor in tensors)
            report[get_layer_name(target.weight)] = {
                "nonzeros": nonzeros,
                "sparsity": 1 - nonzeros / sum(tensor.numel() for tensor in tensors),
                "zero_rows": int((~nonzero_mask.any(target.layout.input_axis)).sum()),
                "zero_columns": int((~nonzero_mask.any(target.layout.output_axis)).sum()),
            }
        return report


class SparsityBudget:
    """A `HardThreshold` bound to a model for one task. It implements `ThresholdStage`.

    Args:
        run: Runs the model once, or None if there are no data.
        released: The available fraction of the budget, if a memory locks the weights of earlier tasks.
    """

    def __init__(
        self, threshold: HardThreshold, model: nn.Module, run: Callable[[], Any] | None, released: float
    ) -> None:
        self.model, self._threshold, self._released_fraction = model, threshold, released
        self._target_index = TargetIndex(model, None if run is None else DataflowGraph(model, run))
        self._selectors = threshold.create_selectors(model, self._target_index)
        self._allocated_parameters: list[Tensor] = list(get_named_parameters(model).values())
        self._mask_sources: list[LockedMaskSource] = []
        if run is not None and any(
            target.is_parametrized for target in threshold.select_targets(model, self._target_index)
        ):
            self._check_zeros_preserved(run)

    def _check_zeros_preserved(self, run: Callable[[], Any]) -> None:
        """Applies the threshold temporarily, and raises unless the layers' effective weights become sparse."""
        parameters = get_named_parameters(self.model)
        target_names = {target.weight for target in self._threshold.select_targets(self.model, self._target_index)}
        saved = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        try:
            self.apply_threshold()
            for product, weights, _, _ in DataflowGraph(self.model, run).products:
                for name in target_names.intersection(weights):
                    effective_weight = product.weight
                    if (
                        not effective_weight.isfinite().all()
                        or effective_weight.count_nonzero() > parameters[name].count_nonzero()
                    ):
                        raise ValueError(
                            f"The layer computes its weight from '{name}' in a way that does not preserve zeros, so "
                            "this budget cannot be met. Exclude it with layers=, or remove its parametrization."
                        )
        finally:
            for name, values in saved.items():
                parameters[name].detach().copy_(values)

    def update_allocation(self, mask_sources: Sequence[LockedMaskSource]) -> None:
        """Reallocates the budget if the model's parameters or `mask_sources` have changed."""
        parameters = list(get_named_parameters(self.model).values())
        if are_same_tensors(parameters, self._allocated_parameters) and list(mask_sources) == self._mask_sources:
            return
        locked_masks = {name: mask for source in mask_sources for name, mask in source.get_locked_masks().items()}
        released = self._released_fraction if mask_sources else 1.0
        self._selectors = self._threshold.create_selectors(
            self.model, self._target_index, locked=locked_masks, released=released
        )
        self._allocated_parameters, self._mask_sources = parameters, list(mask_sources)

    def list_parameters(self) -> list[Tensor]:
        """Returns the tensors that `apply_threshold` writes."""
        return [parameter for selector in self._selectors for parameter in selector.list_parameters()]

    def apply_threshold(self) -> None:
        for selector in self._selectors:
            selector.apply_threshold()

    def report(self) -> dict[str, dict[str, float]]:
        """Per layer, from the current weights: its nonzeros, sparsity, and all-zero rows and columns."""
        return self._threshold.report(self.model, self._target_index)
