# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: permuted-mnist
momentum: 0.9
schedule: linear
epochs: 3
batch_size: 512
samples: 10000
experiences: 100
curve_seeds: 0
methods:
- {method: gpm, lr: 0.0016, threshold: 0.8, label: GPM}
- {method: gpm, lr: 0.1, momentum: 0.0, schedule: constant, epochs: 1, batch_size: 128,
  samples: 2000, threshold: 0.74, label: 'GPM, one epoch'}
- {method: sgp, lr: 0.0016, threshold: 0.8, sgp_alpha: 3.0, label: Scaled}
- {method: ridge, lr: 0.12, ridge_strength: 6.0, label: Ridge}
- {method: kron, lr: 0.05, batch_size: 256, kron_strength: 0.7, temperature: 4.0,
  label: Kronecker}
