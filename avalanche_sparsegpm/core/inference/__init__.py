"""Sparse inference with a trained model, and its operation counts."""
