"""Passes over an experience that record layer inputs and output gradients, in memory independent of its size."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed import DistributedGroup
from ..layers import PER_UNIT, Layer, Product, StackedProduct
from ..linalg.covariance import CovarianceAccumulator
from ..linalg.eigendecomposition import Covariance
from ..precision import convert_to_float64, disable_tf32, get_working_dtype
from ..torch_internals import disable_checkpointing
from ..tracing.batches import count_samples, show_progress, split_into_micro_batches
from ..tracing.decoder_inputs import DecoderInputGenerator
from ..tracing.forward_pass import (
    Forward,
    call_model,
    enter_inspection_mode,
    get_prediction_tensors,
    initialize_lazy_model,
    iterate_tensors,
    set_eval_mode,
    uses_batch_statistics,
)
from ..tracing.layer_tracer import LayerCall, LayerTracer
from ..tracing.model_inspection import get_layer_name, get_model_device, get_named_tensors, unwrap_model
from ..tracing.packing import PackingDetector
from ..tracing.padding import PaddingDetector
from ..tracing.parameter_usage import LayerSignature, ParameterUsage
from ..tracing.predictions import find_predictions
from ..tracing.running_statistics import find_running_statistics
from .forward_result import GradientSampler, RecordedCall, create_forward_result
from .output_statistics import OutputStatistics

# At a nonzero tolerance, a layer's patches or tokens are subsampled to approximately these row counts.
_ROWS_PER_INPUT, _MIN_ROW_COUNT = 4, 16384
_MIN_SOFT_RULE_ROW_COUNT = 4096
_MIN_PATCHES_PER_SAMPLE, _MIN_SAMPLE_COUNT = 2, 32
# The maximum element count of layer inputs and outputs in one backward pass, by device type.
_MAX_ACTIVATION_ELEMENTS = {"cpu": 2**26, "other": 2**28}


class Capture:
    """Runs the data of one experience through a model, to estimate input covariances and output gradients.

    Args:
        batches: Must support repeated iteration.
        forward: Runs the model on one batch. By default a batch is the model's arguments.
        outputs_are_logits: Whether the loss applies a softmax to the outputs, or a function that returns this.
        scales: Whether normalization scales count as layers.
        adapters: Maps the weight name of each down-projection to its up-projection. The pair counts as one layer.

    Attributes:
        sample_count: The number of samples on this rank, counting each sequence of a packed row. Set by `trace_inputs`.
        output_statistics: The statistics of the model's outputs. Set by `trace_inputs`.
        last_layer: The name of the weight matrix that was applied last. Set by `trace_inputs`.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        forward: Forward | None = None,
        *,
        outputs_are_logits: bool | Callable[[], bool] = False,
        scales: bool = False,
        adapters: Mapping[str, Layer] | None = None,
    ) -> None:
        self.model, self.ranks = unwrap_model(model), DistributedGroup(model)
        self.tensors = get_named_tensors(model)
        self.batches = [batches] if isinstance(batches, Mapping) else batches
        self.forward = forward or (lambda batch: call_model(self.model, batch))
        self.sample_count = 0
        self.output_statistics = OutputStatistics(self.ranks)
        self.last_layer: str | None = None
        self._outputs_are_logits, self._include_norm_scales, self._adapters = outputs_are_logits, scales, adapters or {}
        self._padding = PaddingDetector(self.model)
        self._packing = PackingDetector(self.model)
        self._decoder_inputs = None if forward else DecoderInputGenerator(self.model)
        self._accumulators: dict[str, CovarianceAccumulator] = {}
        self._tolerances: dict[str, float] = {}
        self._covariance_cache: dict[str, list[Covariance]] | None = None
        self._consumed_layers: set[str] = set()
        self._first_batch: list[Any] = []
        self._row_counts: Counter[str] = Counter()
        self._generator = torch.Generator().manual_seed(self.ranks.rank)
        self._batch_size = self._max_elements_per_sample = 0

    @cached_property
    def outputs_are_logits(self) -> bool:
        setting = self._outputs_are_logits
        return self.ranks.broadcast_object(setting() if callable(setting) else setting)

    def count_block_outputs(self, layer: Layer) -> int:
        """Returns the number of outputs in each block of `layer`."""
        layer = self._adapters.get(layer.weight, layer)
        return layer.count_outputs(self.tensors[layer.weight].shape) // layer.blocks

    def _iterate_outputs(
        self, tracer: LayerTracer, title: str, micro_batch_size: int | None = None, batch_fraction: float = 1.0
    ) -> Iterator[Any]:
        def trace_batch(batch: Any) -> Any:
            with self._packing.record_pass(self._batch_size), tracer:
                return self.forward(batch)

        batch_count = 0
        for full_batch in show_progress(self.batches, title):
            if self._decoder_inputs is not None:
                full_batch = self._decoder_inputs.complete_batch(full_batch)
            if not self._first_batch:
                self._first_batch = [full_batch]
                initialize_lazy_model(self.model, partial(self.forward, full_batch))
            batch_count += 1
            if math.ceil(batch_count * batch_fraction) == math.ceil((batch_count - 1) * batch_fraction):
                continue
            for batch in (
                [full_batch] if micro_batch_size is None else split_into_micro_batches(full_batch, micro_batch_size)
            ):
                self._batch_size = count_samples(batch)
                with disable_checkpointing():
                    output = self._padding.run_pass(partial(trace_batch, batch), partial(self.forward, batch))
                yield output
                del output
                tracer.end_batch()
        if not sum(self.ranks.all_gather_object(batch_count)):
            raise ValueError(
                "There are no samples to protect. Pass a non-empty list or loader, not an exhausted iterator."
            )

    def trace_inputs(self, get_tolerance: Callable[[LayerCall], float | None]) -> ParameterUsage:
        """Runs the forward passes, accumulates the input covariances and returns how each parameter was used.

        Args:
            get_tolerance: Returns the error allowed in a layer's input covariance, as a fraction of its trace, or
                None to skip the layer.
        """
        signatures: dict[str, set[LayerSignature]] = {}
        element_count = 0

        def record_call(call: LayerCall, output: Tensor) -> Tensor:
            nonlocal element_count
            product, row_mask = call.product, self._padding.get_next_row_mask(call.weight)
            tracer.traverse_autograd_graph([product.inputs])
            seen = signatures.setdefault(call.weight, set())
            seen.add(LayerSignature(call.bias, product.blocks, product.layout.name))
            element_count += product.inputs.numel() + output.numel()
            if product.layout is not PER_UNIT:
                self.last_layer = call.weight
                row_count = product.row_count() if row_mask is None else int(row_mask.sum())
                is_stacked = isinstance(product, StackedProduct)
                self._row_counts[call.weight] += math.ceil(row_count / product.blocks) if is_stacked else row_count
            tolerance = get_tolerance(call)
            if tolerance is not None and len({(signature.blocks, signature.layout_name) for signature in seen}) == 1:
                self._tolerances[call.weight] = tolerance
                self._add_inputs(call.weight, product, row_mask)
            return output

        tracer = LayerTracer(self.model, record_call, traces_scales=self._include_norm_scales)
        self.sample_count, self._row_counts = 0, Counter()
        with enter_inspection_mode(self.model), disable_tf32(get_model_device(self.model).type):
            with tracer:  # some modules fold parameters into a cache when their mode changes
                set_eval_mode(self.model.train())
            with _enable_all_gradients(self.model), torch.enable_grad():
                for output in self._iterate_outputs(tracer, "Capturing inputs"):
                    tracer.traverse_autograd_graph([*iterate_tensors(output), *get_prediction_tensors(output)])
                    sequence_lengths = self._packing.sequence_lengths
                    self.sample_count += self._batch_size if sequence_lengths is None else len(sequence_lengths)
                    self.output_statistics.record_outputs(find_predictions(output))
                    if self._batch_size in map(count_samples, get_prediction_tensors(output)):
                        self._max_elements_per_sample = max(
                            self._max_elements_per_sample, element_count // self._batch_size
                        )
                    element_count = 0
            statistics = {}
            if self._first_batch:
                micro_batch = next(
                    split_into_micro_batches(
                        self._first_batch[0], self._get_micro_batch_size() or count_samples(self._first_batch)
                    )
                )
                statistics = find_running_statistics(
                    self.model, partial(self.forward, micro_batch), tracer.read_tensor_ids
                )
        lookups = {table: rows.cpu() for table, rows in tracer.lookups.items()}
        usage = ParameterUsage()
        for seen in self.ranks.all_gather_object(ParameterUsage(signatures, lookups, tracer.other_uses, statistics)):
            usage.merge_usage(seen)
        return usage

    def _get_micro_batch_size(self) -> int | None:
        """Returns how many samples fit in the activation limit, or None if batches must not be split."""
        if not self._max_elements_per_sample or uses_batch_statistics(self.model):
            return None
        return max(
            1,
            _MAX_ACTIVATION_ELEMENTS.get(get_model_device(self.model).type, _MAX_ACTIVATION_ELEMENTS["other"])
            // self._max_elements_per_sample,
        )

    def estimate_activation_elements(self) -> int:
        """Estimates the element count of the layer inputs, layer outputs and gradients in one backward pass."""
        return (
            2
            * self._max_elements_per_sample
            * min(self._batch_size, max(2, self._get_micro_batch_size() or self._batch_size))
        )

    def _compute_batch_fraction(self, target_row_count: int) -> float:
        """Returns the fraction of batches that gives an average weight `target_row_count` patches or tokens."""
        sizes = {name: self.tensors[name].numel() for name in self._row_counts}
        mean_row_count = sum(count * sizes[name] for name, count in self._row_counts.items()) / max(
            1, sum(sizes.values())
        )
        if mean_row_count <= _MIN_PATCHES_PER_SAMPLE * self.sample_count:
            return 1.0  # too few rows per sample to skip any batch
        return min(1.0, max(target_row_count / mean_row_count, _MIN_SAMPLE_COUNT / self.sample_count))

    def subsample_row_indices(self, row_count: int, width: int, tolerance: float = 1.0) -> Tensor | None:
        """Returns the indices of a stratified sample of this batch's rows, or None if all rows are needed."""
        batch_count = len(self.batches) if isinstance(self.batches, Sized) else 1
        min_row_count = _MIN_ROW_COUNT if tolerance < 1 else _MIN_SOFT_RULE_ROW_COUNT
        target_row_count = max(self._batch_size, max(_ROWS_PER_INPUT * width, min_row_count) // max(1, batch_count))
        if row_count <= 1.5 * target_row_count:
            return None
        offsets = torch.rand(target_row_count, generator=self._generator, dtype=torch.float64)
        return (
            ((torch.arange(target_row_count) + offsets) * (row_count / target_row_count))
            .long()
            .clamp(max=row_count - 1)
        )

    def _add_inputs(self, name: str, product: Product, row_mask: Tensor | None) -> None:
        accumulator = self._get_input_accumulator(name, product.blocks, product.width)
        row_count = product.row_count()
        indices = None if row_mask is None or len(row_mask) != row_count else row_mask.nonzero().flatten().cpu()
        row_count, weight = row_count if indices is None else len(indices), 1.0
        tolerance = self._tolerances[name]
        if tolerance and (subsample := self.subsample_row_indices(row_count, product.width, tolerance)) is not None:
            indices, weight = subsample if indices is None else indices[subsample], row_count / len(subsample)
        for chunk in product.input_rows() if indices is None else product.rows_at(indices):
            accumulator.add_rows(chunk.reshape(len(chunk), -1, product.width), product.covered, weight)

    def create_accumulator(
        self, weight_name: str, block_count: int, width: int, tolerance: float, description: str
    ) -> CovarianceAccumulator:
        like = self.tensors[weight_name].new_empty(0, dtype=get_working_dtype(self.tensors[weight_name]))
        return CovarianceAccumulator(
            block_count, width, like, tolerance, f"{description} layer '{get_layer_name(weight_name)}'"
        )

    def _get_input_accumulator(self, weight_name: str, block_count: int, width: int) -> CovarianceAccumulator:
        if weight_name not in self._accumulators:
            tolerance = self._tolerances.get(weight_name, 0.0)
            self._accumulators[weight_name] = self.create_accumulator(
                weight_name, block_count, width, tolerance, "The inputs of"
            )
        return self._accumulators[weight_name]

    def compute_input_covariances(self, layer: Layer) -> list[Covariance]:
        """Returns the input covariance E[xxᵀ] of each block of `layer`. The caller must not modify them in place.

        The call consumes what `trace_inputs` accumulated. A second call for the same layer repeats the forward
        passes, except inside `cache_covariances`.
        """
        name = layer.weight
        if self._covariance_cache is not None and name in self._covariance_cache:
            return self._covariance_cache[name]
        if name in self._consumed_layers:
            retraced_layers, self._consumed_layers = self._consumed_layers, set()
            self.trace_inputs(
                lambda call: self._tolerances.get(call.weight) if call.weight in retraced_layers else None
            )
        has_bias = layer.bias is not None
        covariances = self._get_input_accumulator(name, layer.blocks, layer.width - has_bias).compute_covariances(
            self.ranks, append_ones=has_bias
        )
        del self._accumulators[name]
        self._consumed_layers.add(name)
        if self._covariance_cache is not None:
            self._covariance_cache[name] = covariances
        return covariances

    def compute_dense_input_covariance(self, layer: Layer) -> Tensor:
        """Returns `compute_input_covariances` as one float64 tensor of shape (blocks, width, width)."""
        return torch.stack(
            [convert_to_float64(covariance.to_matrix()) for covariance in self.compute_input_covariances(layer)]
        )

    @contextmanager
    def cache_covariances(self) -> Iterator[None]:
        """Caches the input covariances, so that several rules can read them."""
        outer_cache = self._covariance_cache
        self._covariance_cache = {} if outer_cache is None else outer_cache
        try:
            yield
        finally:
            self._covariance_cache = outer_cache

    def backpropagate_gradients(
        self,
        layers: Mapping[str, Layer],
        samplers: Sequence[GradientSampler],
        callback: Callable[[LayerCall, list[Tensor | None]], None],
        target_row_count: int,
    ) -> int:
        """Backpropagates each sampler's gradients, and invokes `callback(call, deltas)` for each layer call.

        `deltas` has one δ per sampler, or None where the sampler's gradient does not reach the layer. δ is the gradient
        at the layer's output, of shape (blocks, samples, positions, outputs), and is zero at padded positions.

        Args:
            target_row_count: The approximate number of patches or tokens to use. Batches are skipped at regular
                intervals to reach it.

        Returns:
            The number of samples on all ranks.
        """
        sample_count = 0
        perturbations: list[tuple[LayerCall, Product, Tensor]] = []
        pending_adapters: dict[str, LayerCall] = {}
        masks: dict[int, Tensor | None] = {}
        calls: list[RecordedCall] = []

        def record_call(call: LayerCall, output: Tensor) -> Tensor:
            masks[id(call.product.inputs)] = self._padding.get_next_row_mask(call.weight)
            output = add_perturbation(call, output)
            if call.product.layout is not PER_UNIT or not calls:
                calls.append(RecordedCall(call, output.shape, output.grad_fn))
            return output

        def add_perturbation(call: LayerCall, output: Tensor) -> Tensor:
            if call.weight in self._adapters:
                pending_adapters[self._adapters[call.weight].weight] = call
                return output
            owning_call = pending_adapters.pop(call.weight, call)
            if owning_call.weight not in layers:
                return output
            zeros = output.new_zeros(()).expand(output.shape).requires_grad_()
            perturbations.append((owning_call, call.product, zeros))
            return output + zeros

        tracer = LayerTracer(self.model, record_call, traces_scales=self._include_norm_scales)
        with (
            enter_inspection_mode(self.model),
            torch.enable_grad(),
            disable_tf32(get_model_device(self.model).type),
            _disable_recurrent_cudnn(self.model),
        ):
            for output in self._iterate_outputs(
                tracer,
                "Estimating curvature",
                self._get_micro_batch_size(),
                self._compute_batch_fraction(target_row_count),
            ):
                predictions = find_predictions(output)
                masks |= {id(tensor): self._padding.get_next_row_mask() for tensor, _ in predictions}
                predictions = [item for item in predictions if item.tensor.requires_grad and item.tensor.numel()]
                if perturbations and predictions:
                    row_masks = [masks[id(tensor)] for tensor, _ in predictions]
                    forward_result = create_forward_result(
                        predictions, row_masks, calls, self._packing, self._batch_size
                    )
                    sample_count += forward_result.sample_count
                    deltas = [
                        _compute_output_gradients(
                            sampler(forward_result), masks, [zeros for *_, zeros in perturbations]
                        )
                        for sampler in samplers
                    ]
                    del forward_result, predictions, output
                    with torch.no_grad():
                        for (call, product, _), *layer_deltas in zip(perturbations, *deltas, strict=True):
                            callback(
                                call, [None if delta is None else product.output_rows(delta) for delta in layer_deltas]
                            )
                    del deltas
                for container in (perturbations, masks, calls):
                    container.clear()
        return sum(self.ranks.all_gather_object(sample_count))

    def group_rows_by_sample(self, rows: Tensor, product: Product) -> list[Tensor]:
        """Splits the `rows` of `product` into tensors of shape (blocks, samples, positions, width).

        The model may have flattened the batch, and a packed batch needs one tensor for each sequence length.
        """
        if isinstance(product, StackedProduct):
            return [rows]
        if self._packing.is_packed(rows.shape[1:3].numel()):
            return self._packing.split_into_sequences(rows)
        if rows.shape[2] != 1 or rows.shape[1] % self._batch_size:
            return [rows]
        return [rows.reshape(len(rows), self._batch_size, -1, rows.shape[-1])]


def _compute_output_gradients(
    sampled_gradients: Sequence[tuple[Tensor, Tensor]],
    masks: Mapping[int, Tensor | None],
    perturbations: Sequence[Tensor],
) -> Sequence[Tensor | None]:
    tensors, gradients = [], []
    for tensor, gradient in sampled_gradients:
        if tensor.requires_grad:
            row_mask = masks.get(id(tensor))
            has_matching_length = row_mask is not None and len(row_mask) == tensor.shape[:-1].numel()
            tensors.append(tensor)
            gradients.append(
                gradient * row_mask.view(*tensor.shape[:-1], 1)
                if row_mask is not None and has_matching_length
                else gradient
            )
    if not tensors:
        return [None] * len(perturbations)
    return torch.autograd.grad(tensors, perturbations, gradients, retain_graph=True, allow_unused=True)


@contextmanager
def _disable_recurrent_cudnn(model: nn.Module) -> Iterator[None]:
    """cuDNN cannot differentiate a recurrent layer in eval mode. `cudnn.flags` would also reset the precision."""
    is_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = is_enabled and not any(isinstance(module, nn.RNNBase) for module in model.modules())
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = is_enabled


@contextmanager
def _enable_all_gradients(model: nn.Module) -> Iterator[None]:
    """Temporarily sets `requires_grad` on frozen parameters, since they may be unfrozen later."""
    frozen = [
        parameter for parameter in model.parameters() if parameter.is_floating_point() and not parameter.requires_grad
    ]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
