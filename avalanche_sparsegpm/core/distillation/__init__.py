"""Distillation on reference inputs: samples from a Gaussian mixture of the old inputs, and the current minibatch."""
