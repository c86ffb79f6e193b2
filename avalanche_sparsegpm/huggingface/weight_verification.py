"""Verifies that a resumed model has the weights that a callback's state was saved with."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..checksums import compute_checksum
from ..core.linalg.weight_fingerprint import WeightFingerprint, compare_fingerprints, compute_fingerprints
from ..core.tracing.model_inspection import get_named_parameters, unwrap_model


def _get_materialized_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in get_named_parameters(model).items() if not parameter.is_meta}


def create_weight_record(model: nn.Module) -> dict[str, Any]:
    """Returns a checksum of each trainable parameter, and a fingerprint of each weight matrix.

    The values are those of `state_dict`, which the `Trainer` saves. Between proximal steps, they differ from the
    parameters. A fingerprint is computed on the weight's device, so a frozen base model is not copied to the CPU.
    """
    root = unwrap_model(model)
    state = root.state_dict()
    saved_values: dict[Tensor, Tensor] = {
        parameter: state.get(key, parameter) for key, parameter in root.named_parameters()
    }
    parameters = _get_materialized_parameters(model)
    matrices = {name: saved_values[parameter] for name, parameter in parameters.items() if parameter.dim() > 1}
    return {
        "checksums": {
            name: [str(parameter.dtype), compute_checksum(saved_values[parameter])]
            for name, parameter in parameters.items()
            if parameter.requires_grad
        },
        "fingerprints": {name: list(fingerprint) for name, fingerprint in compute_fingerprints(matrices).items()},
    }


def find_mismatched_weights(record: Mapping[str, Any], model: nn.Module) -> list[str]:
    """Returns the names of the parameters that differ from `record`, or an empty list if this is the same model.

    Trainable parameters must be bitwise equal, unless their dtype has changed. Most other matrices must be equal up
    to rounding: an adapter's checkpoint omits them, and an unused layer may be initialized randomly in each process.
    """
    parameters = _get_materialized_parameters(model)
    mismatched_names = []
    fingerprints = {name: WeightFingerprint(*fields) for name, fields in record["fingerprints"].items()}
    for name, (dtype, checksum) in record["checksums"].items():
        if name not in parameters:
            mismatched_names.append(name)
        elif str(parameters[name].dtype) == dtype:
            fingerprints.pop(name, None)
            if compute_checksum(parameters[name]) != checksum:
                mismatched_names.append(name)
    similarities = compare_fingerprints(fingerprints, parameters)
    unequal_names = [name for name, similarity in similarities.items() if not similarity.is_equal]
    return mismatched_names + (unequal_names if 2 * len(unequal_names) > len(similarities) else [])
