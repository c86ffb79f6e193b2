"""The EKFAC penalty with no settings."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from ...argument_validation import validate_number
from ..curvature.capture import Capture
from ..curvature.context import Context, State
from ..curvature.forward_result import ForwardResult, GradientSampler
from ..hyperparameters import Hyperparameters
from ..layers import Layer, Product
from ..linalg.matmul import apply_linear
from ..linalg.subspace import accumulate_eigenpairs, average_over_basis, get_complement_dimension
from ..linalg.validation import require_condition
from ..precision import get_working_dtype
from ..tracing.layer_tracer import LayerCall
from .quadratic_penalty import (
    DEFAULT_TEMPERATURE,
    ElasticRule,
    create_noise_generator,
    create_output_sampler,
    draw_noise,
)

_REFERENCE_DEPTH = 3  # the number of layers at which `penalty_weight` applies as it is
_MAX_FEATURE_RANK = 2048
_MAX_INTERVAL_MULTIPLE = 4
_RELATIVE_EIGENVALUE_FLOOR = 1e-8  # of the features' mean eigenvalue
Spectrum = tuple[Tensor, Tensor, int]  # eigenvectors, eigenvalues and sample count


class Retention(ElasticRule):
    """An EKFAC penalty on each output of a model and on the features that its last layer reads, with nothing to tune.

    It is `Kronecker` with three additions. The features are whitened, so that a later head can use any direction of
    them. Damping limits the drift of units that were inactive on old data. And the penalty grows with the number of
    layers, because a block-diagonal Fisher matrix underestimates changes that add up across layers.

    Args:
        strength: Multiplies the penalty. 0 is plain training.
        solved_head: A `ClosedFormHead` replaces the last layer, so that layer's penalty does not grow with depth.

    Raises:
        ValueError: `strength` is negative or not finite.
    """

    stored_type = "Retention"
    stored_fields = {"solved_head": "solved_head"}
    hyperparameters = Hyperparameters()

    def __init__(self, strength: float = 1.0, *, solved_head: bool = False) -> None:
        self.solved_head = solved_head
        self.strength = validate_number("strength", strength, "[0, inf)")

    def probes(
        self, states: Mapping[str, list[State]], contexts: Sequence[Context], capture: Capture
    ) -> dict[str, GradientSampler]:
        generator, constants = create_noise_generator(capture, contexts[0].experiences), self.hyperparameters
        sample_outputs = create_output_sampler(generator, DEFAULT_TEMPERATURE, capture.outputs_are_logits or None)
        sample_features = _create_feature_sampler(states, capture, generator, constants.feature_weight)
        depth = _compute_depth_factor(contexts, capture)

        def sample_gradients(result: ForwardResult) -> list[tuple[Tensor, Tensor]]:
            # All terms are independent, so their Fisher matrices add. Each output has the weight that it would have
            # alone: a loss is a mean over tokens or pixels, and `depth` does not apply to such a mean.
            gradients: list[tuple[Tensor, Tensor]] = []
            features: dict[int, tuple[LayerCall, float]] = {}  # heads that read the same tensor share one term
            for output, (tensor, gradient) in zip(result.outputs, sample_outputs(result), strict=True):
                divisor = (output.predictions_per_sample * (depth if tensor.dim() > 2 else 1.0)) ** 0.5
                gradients.append((tensor, gradient / divisor))
                key = id(output.last_call.product.inputs)
                if key not in features or divisor < features[key][1]:
                    features[key] = (output.last_call, divisor)
            for call, divisor in features.values():
                name = capture.last_layer if len(result.outputs) == 1 else call.weight
                if (feature_gradient := sample_features(name, call.product)) is not None:
                    gradients.append((call.product.inputs, feature_gradient / divisor))
            return gradients

        return {"importance": sample_gradients}

    def learn(
        self, states: Mapping[str, list[State]], contexts: Sequence[Context], capture: Capture
    ) -> dict[str, list[State]]:
        if not contexts:
            return {}
        depth = _compute_depth_factor(contexts, capture)
        learned, sample_count = super().learn(states, contexts, capture), _count_all_samples(capture)
        for name, blocks in learned.items():
            layer_depth = torch.tensor(1.0 if self.solved_head and name == capture.last_layer else depth)
            counts = _add_experience(states.get(name, [{}])[0], sample_count)
            learned[name] = [state | counts | {"depth": layer_depth} for state in blocks]
        return learned

    def compute_penalty_curvature(self, state: State) -> Tensor:
        constants, eigenvalues = self.hyperparameters, state["importance"]
        decay = min(1.0, constants.decay_start / int(state["experiences"])) ** 0.5
        damped = eigenvalues + constants.damping * average_over_basis(state["outputs"], eigenvalues)
        return constants.penalty_weight * decay * float(state["depth"]) * damped

    def _select_proximal_interval(self) -> int:
        """A weak penalty changes the weights less in each step, so it can be deferred for longer."""
        multiple = min(_MAX_INTERVAL_MULTIPLE, max(1, round(self.strength**-0.5)))
        return multiple * super()._select_proximal_interval()

    def validate_state(self, state: State, layer: Layer) -> None:
        super().validate_state(state, layer)
        for key in ("experiences", "samples"):
            require_condition(int(state[key]) > 0, f"the number of {key} is not positive")
        require_condition(float(state["depth"]) >= 1, "the depth is below 1")


def _compute_depth_factor(contexts: Sequence[Context], capture: Capture) -> float:
    """L times a block-diagonal matrix of L blocks bounds the full one. A mean over tokens stays far below that."""
    is_per_position = capture.output_statistics.has_per_position_outputs()
    return 1.0 if is_per_position else max(1.0, len(contexts) / _REFERENCE_DEPTH)


def _count_all_samples(capture: Capture) -> int:
    return sum(capture.ranks.all_gather_object(capture.sample_count))


def _add_experience(state: State, sample_count: int) -> State:
    """Returns a layer's counts after one more experience. A task's own head has seen fewer than the model."""
    increments = {"experiences": 1, "samples": sample_count}
    return {key: torch.tensor(int(state.get(key, 0)) + count) for key, count in increments.items()}


def _get_stored_spectrum(state: State, sample_count: int) -> Spectrum:
    """Returns the spectrum of a layer's inputs. `state` has the input factor of this experience, but not its counts."""
    state = state | _add_experience(state, sample_count)
    return state["inputs"], state["input_energy"] / int(state["experiences"]), int(state["samples"])


def _capture_spectrum(name: str, capture: Capture, sample_count: int) -> Spectrum:
    """Returns the spectrum of the inputs of a layer in `free=`, which have not been captured."""
    layers: list[Layer] = []

    def select_last_layer(call: LayerCall) -> float | None:
        if call.weight != name:
            return None
        layers[:] = [Layer(name, None, call.product.blocks, call.product.width)]
        return 1.0

    capture.trace_inputs(select_last_layer)
    covariance = capture.compute_input_covariances(layers[0])[0]
    eigenvalues, basis = accumulate_eigenpairs(None, None, covariance, _MAX_FEATURE_RANK)
    return basis, eigenvalues, sample_count


def _create_feature_sampler(
    states: Mapping[str, list[State]], capture: Capture, generator: torch.Generator, weight: float
) -> Callable[[str | None, Product], Tensor | None]:
    """Samples a gradient at a product's inputs, whose Fisher matrix is `weight` times the mean squared whitened change.

    The returned function takes the name of the layer whose input spectrum does the whitening, and the product.
    """
    sample_count, last_layer = _count_all_samples(capture), capture.last_layer
    free_spectra = {}
    if last_layer is not None and last_layer not in states and capture.tensors[last_layer].requires_grad:
        free_spectra[last_layer] = _capture_spectrum(last_layer, capture, sample_count)

    @cache
    def get_whitening(name: str) -> tuple[Callable[[Tensor], Tensor], int] | None:
        if not capture.tensors[name].requires_grad:
            return None
        spectrum = _get_stored_spectrum(states[name][0], sample_count) if name in states else free_spectra.get(name)
        return None if spectrum is None else (_create_whitening(*spectrum), len(spectrum[0]))

    def sample_gradient(name: str | None, product: Product) -> Tensor | None:
        features, is_dense = product.inputs, type(product) is Product and product.blocks == 1
        if name is None or not is_dense or not features.requires_grad or (whitening := get_whitening(name)) is None:
            return None
        whiten_rows, width = whitening
        if width - features.shape[-1] not in (0, 1):
            return None
        noise = weight**0.5 * draw_noise((features.shape[:-1].numel(), width), generator)
        gradient = whiten_rows(noise.to(features.device, get_working_dtype(features)))[:, : features.shape[-1]]
        return gradient.reshape(features.shape).to(features)

    return sample_gradient


def _create_whitening(basis: Tensor, eigenvalues: Tensor, sample_count: int) -> Callable[[Tensor], Tensor]:
    # Few samples underestimate the eigenvalues beyond about half their number.
    smallest_reliable = eigenvalues[sample_count // 2] if sample_count // 2 < len(eigenvalues) else 0.0
    floor = (_RELATIVE_EIGENVALUE_FLOOR * average_over_basis(basis, eigenvalues) + smallest_reliable).clamp(min=1e-30)
    scales = (len(basis) * (eigenvalues + floor)).rsqrt() * eigenvalues.any()
    complement_scale = scales[-1] if get_complement_dimension(basis) else 0.0
    scaled, transposed = basis * (scales[: basis.shape[1]] - complement_scale), basis.T.contiguous()
    return lambda rows: apply_linear(apply_linear(rows, transposed.to(rows)), scaled.to(rows)) + complement_scale * rows
