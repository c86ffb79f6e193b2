"""Measurements of a trained model, for the paper's figures and the cost columns."""

import base64
import copy
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...core.curvature.capture import Capture
from ...core.distributed import DistributedGroup
from ...core.gates.gate_set import GateSet
from ...core.inference.macs import count_macs
from ...core.inference.sparse import to_sparse_inference
from ...core.linalg.eigendecomposition import compute_required_rank, get_noise_floor
from ...core.projection.coverage import Coverage
from ...core.tracing.forward_pass import (
    call_model,
    enter_inspection_mode,
    extract_model_inputs,
    is_multi_task,
    uses_batch_statistics,
)
from ...core.tracing.model_inspection import get_layer_name
from ...plugins.base.sampling import create_sample_loader
from ...plugins.strategy import Experience, Strategy
from ..results.result import Boundary, Subspace

THRESHOLDS = (0.9, 0.95, 0.99, 1.0)
_MAX_SPECTRUM_WIDTH, _GRID_SIZE = 1025, 160


def _collect_inputs(
    strategy: Strategy, experience: Experience, sample_count: int | None, batch_size: int = 256
) -> list[Any]:
    loader = create_sample_loader(experience.dataset, batch_size, DistributedGroup(strategy.model), sample_count)
    with enter_inspection_mode(strategy.model):
        return [extract_model_inputs(strategy.model, batch) for batch in loader]


def measure_subspaces(strategy: Strategy, experience: Experience) -> dict[str, Subspace]:
    """Measures each dense hidden layer's inputs: the variance of the top 50 eigenvectors, and the dimension."""
    capture = Capture(strategy.model, _collect_inputs(strategy, experience, 10_000))
    tensors = capture.tensors
    narrow_weights = {name for name, t in tensors.items() if t.dim() == 2 and t.shape[1] <= _MAX_SPECTRUM_WIDTH}
    if len(narrow_weights) < 2:
        return {}
    usage = capture.trace_inputs(lambda use: 0.0 if use.weight in narrow_weights else None)
    subspaces = {}
    for layer in list(Coverage().merge_usage(usage, tensors, tensors.keys() - narrow_weights, {}).layers.values())[1:]:
        covariance = capture.compute_dense_input_covariance(layer)[0]
        eigenvalues = torch.linalg.eigvalsh(covariance).flip(0).clamp(min=0)
        floor = get_noise_floor(tensors[layer.weight].dtype)
        subspaces[get_layer_name(layer.weight)] = Subspace(
            captured_variance=(eigenvalues.cumsum(0) / eigenvalues.sum()).nan_to_num(1)[:50].round(decimals=4).tolist(),
            dimension={str(t): compute_required_rank(eigenvalues, covariance.trace(), t, floor) for t in THRESHOLDS},
        )
    return subspaces


def count_activations(strategy: Strategy, experience: Experience) -> dict[str, list[float]]:
    """Counts the nonzero activations of each gated unit on `experience`: ν in the paper's equation 3."""
    if not GateSet(strategy.model).get_named_gates():
        return {}
    batches = _collect_inputs(strategy, experience, 10_000)
    with enter_inspection_mode(strategy.model), GateSet(strategy.model).count_activations() as counts:
        for inputs in batches:
            call_model(strategy.model, inputs)
    return {name: count.tolist() for name, count in counts.items()}


def compute_decision_boundary(strategy: Strategy, experiences: Sequence[Experience]) -> Boundary | None:
    """Returns the predicted class on a grid and a subset of the points, for two-dimensional binary data only."""
    x = experiences[0].dataset[0][0]
    if is_multi_task(strategy.model) or getattr(x, "shape", None) != (2,):
        return None
    samples = [e.dataset[i] for e in experiences for i in range(min(len(e.dataset), 400 // len(experiences) + 2))]
    points = torch.stack([sample[0] for sample in samples]).cpu()
    extent = round(1.15 * float(points.abs().max()), 2)
    axis = torch.linspace(-extent, extent, _GRID_SIZE)
    with enter_inspection_mode(strategy.model):
        classes = call_model(strategy.model, torch.cartesian_prod(axis, axis).flip(1)).argmax(1).cpu().numpy()
    if classes.max() > 1:
        return None
    rounded = points.double().round(decimals=2).tolist()
    return Boundary(
        extent=extent,
        grid=base64.b64encode(np.packbits(classes).tobytes()).decode(),
        points=[(x, y, int(sample[1])) for (x, y), sample in zip(rounded, samples, strict=True)],
    )


def measure_inference_cost(strategy: Strategy, experience: Experience) -> tuple[int, float]:
    """Returns the multiply-accumulates per sample, and the median single-sample CPU latency in microseconds."""
    batch = next(iter(create_sample_loader(experience.dataset, 64, DistributedGroup(strategy.model), 64)))
    model = to_sparse_inference(copy.deepcopy(strategy.model).cpu())
    batch_size = 2 if uses_batch_statistics(model) else 1
    inputs = extract_model_inputs(model, [part[:batch_size].cpu() for part in batch])
    inputs = inputs if isinstance(inputs, list) else [inputs]
    times = []
    with torch.no_grad():
        for _ in range(30):
            start = time.perf_counter()
            model(*inputs)
            times.append(time.perf_counter() - start)
    return round(count_macs(strategy.model, batch)), round(1e6 * statistics.median(times), 1)
