"""Rules that apply a quadratic penalty with EKFAC curvature around the weights at the start of the experience."""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..constraints.adapter_constraints import AdapterMatrices, FactorProximalStep
from ..constraints.base import Constraint
from ..constraints.proximal_step import DEFAULT_INTERVAL, Curvature, ProximalStep
from ..curvature.capture import Capture
from ..curvature.context import Context, State
from ..curvature.ekfac import (
    average_state_over_outputs,
    expand_state,
    get_eigenvalue_keys,
    has_output_basis,
    update_ekfac_states,
)
from ..curvature.forward_result import ForwardResult, GradientSampler
from ..layers import PER_UNIT, Layer, LayerMatrix
from ..linalg.subspace import average_over_basis, get_complement_dimension
from ..linalg.validation import require_condition, require_orthonormal, require_shape
from ..precision import get_working_dtype
from ..tracing.model_inspection import get_model_device
from .base import MAX_LOW_RANK_WIDTH, Rule

_GAUSSIAN_SCALE = 0.05
DEFAULT_TEMPERATURE = 4.0


class ElasticRule(Rule):
    """A quadratic penalty around the reference weights W₀, enforced by a proximal step.

    With W = W₀ + V·D·Uᵀ, where U and V are the eigenbases of the K-FAC factors, each optimizer step is followed by
    D ← D / (1 + lr·curvature), which is stable at any curvature. `curvature.ekfac` describes the state. Every subclass
    stores EKFAC eigenvalues under the key "importance".

    Attributes:
        strength: Multiplies the penalty curvature. 0 disables the penalty.
        sampler_count: The maximum number of gradient samplers that `probes` returns.
    """

    stored_fields = {"strength": "strength"}
    max_width = MAX_LOW_RANK_WIDTH
    supports_norm_scales = True
    strength: float
    sampler_count = 1

    @abstractmethod
    def probes(
        self, states: Mapping[str, list[State]], contexts: Sequence[Context], capture: Capture
    ) -> dict[str, GradientSampler]:
        """Returns the gradient samplers, by the state key of their eigenvalues. The first determines the output basis.

        Args:
            states: The input K-FAC factors already include this experience. The other entries do not.
        """

    def compute_penalty_curvature(self, state: State) -> Tensor:
        """Returns the penalty curvature at strength 1, with the shape of the EKFAC eigenvalues."""
        return state["importance"]

    def scale_penalty(self, factor: float) -> "ElasticRule":
        scaled = copy.copy(self)
        scaled.strength = factor * self.strength
        return scaled

    def get_tolerance(self, weight_name: str, experience_count: int) -> float:
        return 1.0

    def count_state_elements(self, layer: Layer, output_count: int, max_rank: int | None) -> int:
        input_rank = min(layer.width, max_rank or layer.width)
        output_rank = min(output_count, max_rank or output_count) if has_output_basis(layer, output_count) else 0
        row_count = output_count if layer.layout is PER_UNIT else output_rank + 1
        basis_element_count = (layer.width + 1) * input_rank + (output_count + 1) * output_rank
        return basis_element_count + self.sampler_count * row_count * (input_rank + 1)

    def validate_state(self, state: State, layer: Layer) -> None:
        sizes = []
        for side, length in (("output", len(state["outputs"])), ("input", layer.width)):
            basis = state[f"{side}s"]
            require_orthonormal(basis, length, f"the {side} basis")
            sizes.append(basis.shape[1] + bool(get_complement_dimension(basis)))
            require_shape(state[f"{side}_energy"], (sizes[-1],), f"'{side}_energy'")
        row_count = len(state["outputs"]) if layer.layout is PER_UNIT else sizes[0]
        for key in {"importance", *get_eigenvalue_keys(state)}:
            require_shape(state[key], (row_count, sizes[1]), f"'{key}'")
            require_condition((state[key] >= 0).all(), f"the EKFAC eigenvalues in '{key}' are negative")

    def learn(
        self, states: Mapping[str, list[State]], contexts: Sequence[Context], capture: Capture
    ) -> dict[str, list[State]]:
        create_samplers = partial(self.probes, contexts=contexts, capture=capture)
        return update_ekfac_states(states, contexts, capture, create_samplers) if contexts else {}

    def inherit_state(self, state: State, output_count: int, scale: float) -> State:
        state = state if output_count == len(state["outputs"]) else average_state_over_outputs(state, output_count)
        return state | {key: scale**2 * state[key] for key in get_eigenvalue_keys(state)}

    def _build_curvature(
        self, states: Sequence[State], output_count: int, like: Tensor, scale: float = 1.0
    ) -> Curvature:
        states = [expand_state(state, output_count) for state in states]
        parts = (
            [state["inputs"] for state in states],
            [state["outputs"] for state in states],
            [self.compute_penalty_curvature(state) for state in states],
        )
        stacks = [part[0][None] if len(part) == 1 else torch.stack(part) for part in parts]
        input_basis, output_basis, eigenvalues = (stack.to(like.device, get_working_dtype(like)) for stack in stacks)
        return Curvature(input_basis, output_basis, self.strength * scale**2 * eigenvalues)

    def constrain(self, matrix: LayerMatrix, states: list[State], optimizer: Optimizer) -> Constraint:
        if self.strength == 0:
            return Constraint(matrix)
        curvature = self._build_curvature(states, matrix.shape[1], matrix.weight)
        return ProximalStep(matrix, curvature, self._select_proximal_interval())

    def _select_proximal_interval(self) -> int:
        return DEFAULT_INTERVAL

    def constrain_adapter(self, adapter: AdapterMatrices, states: list[State]) -> tuple[Constraint, Constraint]:
        if self.strength == 0:
            return Constraint(adapter.down), Constraint(adapter.up)
        return FactorProximalStep.create_pair(
            adapter, self._build_curvature(states, adapter.up.shape[1], adapter.up.weight, adapter.scale)
        )

    def summary(self, state: State) -> dict[str, float]:
        per_input = average_over_basis(state["outputs"], state["importance"])
        return {"mean_importance": float(average_over_basis(state["inputs"], per_input))}


def create_noise_generator(capture: Capture, seed: int) -> torch.Generator:
    """Returns a generator on the model's device, with a distinct seed for each pair of `seed` and process rank."""
    generator = torch.Generator(get_model_device(capture.model))
    return generator.manual_seed(seed * capture.ranks.world_size + capture.ranks.rank)


def draw_noise(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Returns standard normal values on the device of `generator`."""
    return torch.randn(shape, generator=generator, device=generator.device)


def create_output_sampler(generator: torch.Generator, temperature: float, softmax: bool | None) -> GradientSampler:
    """Returns a sampler of one gradient per output, whose covariance is the softmax Fisher matrix, or is isotropic.

    Args:
        softmax: None uses the softmax Fisher matrix for the outputs that are named as logits, and False for none.
            True uses it for all outputs if none has such a name.
    """

    def sample_gradient(output: Tensor, axis: int, are_logits: bool) -> Tensor:
        noise = draw_noise(output.shape, generator).to(output.device, get_working_dtype(output))
        if not are_logits or output.dim() < 2 or output.shape[axis] == 1:
            return (_GAUSSIAN_SCALE * noise).to(output)
        probabilities = (output.detach().to(noise) / temperature).softmax(axis)
        probabilities.masked_fill_(output.amax(axis, keepdim=True).isinf(), 0)  # a masked row has no curvature
        weighted = probabilities.sqrt() * noise
        return weighted.addcmul_(probabilities, weighted.sum(axis, keepdim=True), value=-1).to(output)

    def sample_output_gradients(forward_result: ForwardResult) -> list[tuple[Tensor, Tensor]]:
        outputs = forward_result.outputs
        uses_names = softmax is None or (softmax and any(output.is_logits for output in outputs))
        return [
            (tensor, sample_gradient(tensor, axis, is_logits if uses_names else bool(softmax)))
            for tensor, axis, is_logits, *_ in outputs
        ]

    return sample_output_gradients
