"""A replayed CUDA graph runs no Python, so work that differs from step to step must not be captured."""

import torch


def reject_graph_capture(feature: str) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{feature} differs from step to step, so a replayed CUDA graph would not protect the model. "
            "Run the training step outside torch.cuda.graph."
        )
