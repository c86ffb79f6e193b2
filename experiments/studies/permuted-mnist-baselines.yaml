# Table 1, left, extended: 20 tasks, one epoch each. Methods with a memory keep 256 samples a task.
# Of the grids with two settings, only the pairs around the best one were tried.
benchmark: permuted-mnist
experiences: 20
seeds: 3
curve_seeds: 1
batch_size: 128
lr: 0.1
er_memory: 5120
methods:
  - {method: naive, label: Naive, grid: {lr: [0.002, 0.006, 0.02, 0.1]}}
  - {method: joint, label: Joint, grid: {lr: [0.05, 0.1, 0.2, 0.3]}}
  - {method: ewc, label: EWC, published: {acc: 64.53, bwt: -24.70}, grid: {lr: [0.0008, 0.004, 0.02, 0.1], ewc_lambda: [5, 30, 180]}}
  - {method: er, label: Replay, published: {acc: 78.63, bwt: -21.81}, grid: {lr: [0.015, 0.04, 0.1, 0.2]}}
  - {method: gem, label: GEM, seeds: 1, published: {acc: 91.28, bwt: -8.07}, grid: {lr: [0.015, 0.04, 0.1], gem_strength: [0.1, 0.5, 1.5]}}
  - {method: agem, label: A-GEM, published: {acc: 85.54, bwt: -14.33}, grid: {lr: [0.006, 0.015, 0.04, 0.1, 0.2]}}
  - {method: gpm, label: GPM, published: {acc: 81.23, bwt: -14.70}, grid: {threshold: [0.7, 0.8, 0.88, 0.95]}}
  - {method: gpm+k+hd, label: GPM+K+HD, published: {acc: 89.74, bwt: -1.62}, grid: {threshold: [0.55, 0.65, 0.75, 0.85, 0.95]}}
  - {method: sgp, label: Scaled, grid: {threshold: [0.75, 0.85, 0.91, 0.95], sgp_alpha: [0.3, 1, 3, 10]}}
  - {method: ridge, label: Ridge, grid: {ridge_strength: [0.3, 1, 3, 10]}}
  - {method: kron, label: Kronecker, temperature: 4, grid: {kron_strength: [0.3, 0.8, 2, 5]}}
  - {method: retain, label: Retention}
