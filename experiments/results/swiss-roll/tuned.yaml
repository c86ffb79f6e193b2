# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: swiss-roll
lr: 0.05
epochs: 20
model_options:
  sizes: [2, 1024, 1024, 2]
seeds: 3
curve_seeds: 1
methods:
- {method: gpm, label: 'GPM, threshold 0.99'}
- {method: gpm+k, label: 'GPM+K, threshold 0.99'}
- {method: joint, lr: 0.025, label: Joint}
- {method: gpm, threshold: 0.999, label: 'GPM, tuned'}
- {method: gpm+k, threshold: 0.993, label: 'GPM+K, tuned'}
