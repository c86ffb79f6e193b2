"""Scripts that produce the results in docs/. Run them from the repository root, as modules."""
