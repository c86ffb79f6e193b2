# The rules at 100 tasks. GPM has a second set of tries, with fewer updates.
# Of the grids with two settings, the rate that was chosen for 50 tasks was tried with the last value, and the other rate
# with the first three.
benchmark: permuted-mnist
momentum: 0.9
schedule: linear
samples: 10000
experiences: 100
curve_seeds: 0
epochs: 3
batch_size: 512
methods:
  - {method: gpm, label: GPM, grid: {lr: [0.0016, 0.004], threshold: [0.45, 0.55, 0.65, 0.8]}}
  - method: gpm
    label: GPM, one epoch
    epochs: 1
    batch_size: 128
    lr: 0.1
    momentum: 0
    schedule: constant
    samples: 2000
    grid: {threshold: [0.62, 0.74, 0.81, 0.87]}
  - {method: sgp, label: Scaled, sgp_alpha: 3, grid: {lr: [0.0016, 0.004], threshold: [0.55, 0.65, 0.75, 0.8]}}
  - {method: ridge, label: Ridge, grid: {lr: [0.05, 0.12], ridge_strength: [0.4, 1, 2.5, 6]}}
  - {method: kron, label: Kronecker, batch_size: 256, temperature: 4, grid: {kron_strength: [0.7, 1.1, 1.7]}}
