"""At threshold 1, outputs on the captured samples are invariant under all later training."""
