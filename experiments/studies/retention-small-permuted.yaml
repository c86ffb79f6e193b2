# One of the five small streams: RetentionPlugin(), the rule that suits this stream best, and no protection.
benchmark: permuted-mnist
experiences: 20
benchmark_options: {train_size: 15000}
model_options: {sizes: [784, 256, 256, 10], bias: true}
curve_seeds: 0
methods:
  - {method: retain, label: Retention, seeds: 3}
  - {method: kron, label: "Kronecker, strength 1", kron_strength: 1, seeds: 3}
  - {method: naive, label: Naive}
