# The best rule at 20 tasks, beside GPM with as many epochs.
# Of the grid with two settings, only the pairs that lead to the best one and surround it were tried.
benchmark: permuted-mnist
momentum: 0.9
schedule: linear
samples: 10000
experiences: 20
epochs: 6
methods:
  - {method: gpm, label: GPM, batch_size: 512, grid: {lr: [0.003, 0.008, 0.03], threshold: [0.8, 0.88, 0.93]}}
  - {method: kron, label: Kronecker, seeds: 3, batch_size: 256, temperature: 4, grid: {kron_strength: [0.5, 0.8, 1.2, 2]}}
