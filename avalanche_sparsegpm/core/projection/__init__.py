"""The projection memory: the per-layer state of earlier experiences, and the constraints that it puts on a model."""
