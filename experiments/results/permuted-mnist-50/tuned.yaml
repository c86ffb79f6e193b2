# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: permuted-mnist
momentum: 0.9
schedule: linear
samples: 10000
experiences: 50
curve_seeds: 1
epochs: 3
batch_size: 512
methods:
- {method: gpm, label: GPM, lr: 0.0016, threshold: 0.87}
- {method: gpm, label: 'GPM, one epoch', seeds: 3, epochs: 1, batch_size: 128, lr: 0.1,
  momentum: 0, schedule: constant, samples: 2000, threshold: 0.79}
- {method: sgp, label: Scaled, sgp_alpha: 3, lr: 0.0016, threshold: 0.85}
- {method: ridge, label: Ridge, lr: 0.12, ridge_strength: 6.0}
- {method: kron, label: Kronecker, seeds: 3, batch_size: 256, temperature: 4, kron_strength: 1.0}
- {method: kron+k, label: 'Kronecker+K, k=64', k: 64, batch_size: 256, temperature: 4,
  kron_strength: 1.2}
