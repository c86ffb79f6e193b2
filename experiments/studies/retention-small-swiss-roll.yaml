# One of the five small streams: RetentionPlugin(), the rule that suits this stream best, and no protection.
benchmark: swiss-roll
model_options: {sizes: [2, 256, 256, 2]}
curve_seeds: 0
methods:
  - {method: retain, label: Retention, seeds: 3}
  - {method: gpm, label: "GPM, threshold 0.999", threshold: 0.999, seeds: 3}
  - {method: naive, label: Naive}
