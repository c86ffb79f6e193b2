"""Sparse inference, against a dense network of the same shape and against the gated model that it copies."""

from functools import partial
from statistics import median

import torch

from avalanche_sparsegpm import KWinners, to_sparse_inference
from avalanche_sparsegpm.benchmarks import MLP

from .harness import Harness, Row
from .tables import Measurement


@torch.no_grad()
def time_forward_pass(input_size: int, width: int, k: int, batch_size: int, harness: Harness) -> Measurement:
    dense, gated = (harness.build_seeded_model(lambda: MLP([input_size, width, width, 10])).eval() for _ in range(2))
    sparse, repeat_count = to_sparse_inference(KWinners(k).attach(gated)), 100 if batch_size == 1 else 5
    batches = torch.randn(
        repeat_count, batch_size, input_size, device=harness.device
    ).unbind()  # each activates different units

    def time_model(model: torch.nn.Module) -> float:
        return harness.measure_seconds(lambda: [model(x) for x in batches]) / repeat_count

    sparse_seconds, dense_seconds, gated_seconds = harness.measure_interleaved(
        *(partial(time_model, model) for model in (sparse, dense, gated))
    )
    return Measurement(sparse_seconds, dense_seconds, {"Gated model (ms)": 1000 * median(gated_seconds)})


ROWS: dict[str, Row] = {
    f"inference/{size}-{width}-{width}-10, k = {k}, batch {batch_size}": partial(
        time_forward_pass, size, width, k, batch_size
    )
    for size, width, k in ((784, 2048, 64), (300, 1536, 48), (784, 512, 32))
    for batch_size in (1, 64)
}
