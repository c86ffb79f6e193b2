# One of the five small streams: RetentionPlugin(), the rule that suits this stream best, and no protection.
benchmark: pairs-mnist
curve_seeds: 0
methods:
  - {method: retain, label: Retention, seeds: 3}
  - {method: ridge, label: "Ridge, strength 10", ridge_strength: 10, seeds: 3}
  - {method: naive, label: Naive}
