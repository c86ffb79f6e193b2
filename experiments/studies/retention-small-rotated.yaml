# One of the five small streams: RetentionPlugin(), the rule that suits this stream best, and no protection.
benchmark: rotated-mnist
curve_seeds: 0
methods:
  - {method: retain, label: Retention, seeds: 3}
  - {method: kron, label: "Kronecker, strength 10", kron_strength: 10, seeds: 3}
  - {method: naive, label: Naive}
