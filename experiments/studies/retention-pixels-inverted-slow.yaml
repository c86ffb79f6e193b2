# Split MNIST with other pixel values, and rates to suit their size.
benchmark: split-mnist
model: ../retention_variants.py:build_pixel_model
model_options: {sizes: [784, 256, 256, 10], inverted: true, normalised: true}
curve_seeds: 0
methods:
  - {method: retain, label: Retention, lr: 0.01}
