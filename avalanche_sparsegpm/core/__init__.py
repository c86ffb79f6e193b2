"""The algorithms, which depend on torch but not on Avalanche, and work in a plain training loop."""
