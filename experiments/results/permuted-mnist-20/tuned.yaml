# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: permuted-mnist
momentum: 0.9
schedule: linear
samples: 10000
experiences: 20
epochs: 6
methods:
- {method: gpm, label: GPM, batch_size: 512, lr: 0.008, threshold: 0.88}
- {method: kron, label: Kronecker, seeds: 3, batch_size: 256, temperature: 4, kron_strength: 0.8}
