"""Linear algebra on plain tensors: covariances, eigendecompositions, subspaces and fast kernels."""
