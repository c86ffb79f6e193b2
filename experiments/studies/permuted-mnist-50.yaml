# The rules at 50 tasks. The gain rules forget least with small steps, so their grids include the rate.
# GPM has a second set of tries, with fewer updates.
# Of the grids with two settings, only the pairs that lead to the best one and surround it were tried.
benchmark: permuted-mnist
momentum: 0.9
schedule: linear
samples: 10000
experiences: 50
curve_seeds: 1
epochs: 3
batch_size: 512
methods:
  - {method: gpm, label: GPM, grid: {lr: [0.00064, 0.0016, 0.004, 0.015], threshold: [0.6, 0.75, 0.87, 0.92]}}
  - method: gpm
    label: GPM, one epoch
    seeds: 3
    epochs: 1
    batch_size: 128
    lr: 0.1
    momentum: 0
    schedule: constant
    samples: 2000
    grid: {threshold: [0.74, 0.79, 0.84, 0.89]}
  - {method: sgp, label: Scaled, sgp_alpha: 3, grid: {lr: [0.00064, 0.0016, 0.004, 0.015], threshold: [0.7, 0.85, 0.93]}}
  - {method: ridge, label: Ridge, grid: {lr: [0.015, 0.05, 0.12, 0.3], ridge_strength: [0.6, 2, 6, 18]}}
  - {method: kron, label: Kronecker, seeds: 3, batch_size: 256, temperature: 4, grid: {kron_strength: [0.5, 0.7, 1, 1.4]}}
  - {method: kron+k, label: "Kronecker+K, k=64", k: 64, batch_size: 256, temperature: 4, grid: {kron_strength: [0.8, 1.2, 1.8, 2.7]}}
