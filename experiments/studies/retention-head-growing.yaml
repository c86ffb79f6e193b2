# Split MNIST under every rule, with an IncrementalClassifier.
benchmark: split-mnist
model: ../retention_variants.py:growing
model_options: {sizes: [784, 256, 256, 10]}
curve_seeds: 0
methods:
  - {method: gpm, label: "GPM, threshold 0.9", threshold: 0.9}
  - {method: sgp, label: "Scaled, threshold 0.9", threshold: 0.9}
  - {method: ridge, label: "Ridge, strength 10", ridge_strength: 10}
  - {method: kron, label: "Kronecker, strength 10", kron_strength: 10}
  - {method: retain, label: Retention}
