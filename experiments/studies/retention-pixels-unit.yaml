# Split MNIST with other pixel values.
benchmark: split-mnist
model: ../retention_variants.py:build_pixel_model
model_options: {sizes: [784, 256, 256, 10]}
curve_seeds: 0
methods:
  - {method: retain, label: Retention}
