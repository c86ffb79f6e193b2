"""A quadratic penalty whose curvature is the EKFAC approximation of the Fisher matrix."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...argument_validation import create_unknown_name_error, validate_number
from ..curvature.capture import Capture
from ..curvature.context import Context, State
from ..curvature.forward_result import ForwardResult, GradientSampler
from .quadratic_penalty import (
    DEFAULT_TEMPERATURE,
    ElasticRule,
    create_noise_generator,
    create_output_sampler,
    draw_noise,
)

_PROBE_CHOICES = ("auto", "softmax", "gaussian")
_FUTURE_CLASS_VARIANCE_RATIO = 0.001


class Kronecker(ElasticRule):
    """Penalizes the distance from the weights W₀ at the start of the experience, weighted by the Fisher matrix.

    This is the Kronecker-factored Laplace approximation of Ritter et al. (2018), with the EKFAC eigenvalues F of
    George et al. (2018). With W = W₀ + V·D·Uᵀ, where U and V are the eigenbases of the K-FAC factors, each optimizer
    step is followed by the proximal step D ← D / (1 + lr·strength·F), which is stable at any strength.

    Args:
        strength: The penalty coefficient. 0 disables the penalty.
        probe: The distribution of the Monte Carlo output gradients. "softmax" gives the Fisher matrix of logits trained
            with cross-entropy, and "gaussian" a Gauss-Newton matrix that suits any output. "auto" selects "softmax"
            if the strategy's loss applies a softmax or the model returns `logits`.
        temperature: The softmax temperature, which keeps confidently classified samples from having zero curvature.

    Raises:
        ValueError: `probe` is unknown, or `strength` or `temperature` is out of range.
    """

    stored_type = "Kronecker"
    stored_fields = {"temperature": "temperature", "probe": "probe"}

    def __init__(self, strength: float, *, probe: str = "auto", temperature: float = DEFAULT_TEMPERATURE) -> None:
        if probe not in _PROBE_CHOICES:
            raise create_unknown_name_error("probe", probe, _PROBE_CHOICES)
        self.strength = validate_number("strength", strength, "[0, inf)")
        self.temperature = validate_number("temperature", temperature, "(0, inf)")
        self.probe = probe

    def probes(
        self, states: Mapping[str, list[State]], contexts: Sequence[Context], capture: Capture
    ) -> dict[str, GradientSampler]:
        uses_softmax = (capture.outputs_are_logits or None) if self.probe == "auto" else self.probe == "softmax"
        generator = create_noise_generator(capture, contexts[0].experiences)
        sample_outputs = create_output_sampler(generator, self.temperature, uses_softmax)
        if not any(context.will_grow for context in contexts) and not (
            uses_softmax and capture.output_statistics.has_absent_classes()
        ):
            return {"importance": sample_outputs}
        return {
            "importance": lambda forward_result: [
                *sample_outputs(forward_result),
                _sample_future_class_gradient(forward_result, generator),
            ]
        }


def _sample_future_class_gradient(forward_result: ForwardResult, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Samples an isotropic gradient at the features, since future classes may use directions that none uses now."""
    product = forward_result.outputs[0].last_call.product
    standard_deviation = (_FUTURE_CLASS_VARIANCE_RATIO * product.weight.square().sum() / product.outputs).sqrt()
    return product.inputs, standard_deviation * draw_noise(product.inputs.shape, generator).to(product.inputs)
