# Every method on a narrower network. Methods with a memory keep 10 points a task.
# Of the grids with two settings, only the pairs around the best one were tried.
benchmark: swiss-roll
model_options: {sizes: [2, 256, 256, 2]}
epochs: 10
lr: 0.1
seeds: 3
curve_seeds: 1
methods:
  - {method: naive, label: Naive, grid: {lr: [0.002, 0.008, 0.03, 0.1]}}
  - {method: ewc, label: EWC, grid: {ewc_lambda: [1, 10, 100, 1000, 10000, 100000]}}
  - {method: er, label: Replay, grid: {lr: [0.05, 0.1, 0.2, 0.4]}}
  - {method: gem, label: GEM, grid: {lr: [0.001, 0.003, 0.01, 0.03, 0.1], gem_strength: [0, 0.5]}}
  - {method: agem, label: A-GEM, grid: {lr: [0.003, 0.008, 0.02, 0.05, 0.1, 0.2]}}
  - {method: gpm, label: GPM, grid: {threshold: [0.99, 0.997, 0.999, 0.9997]}}
  - {method: gpm+k, label: GPM+K, grid: {threshold: [0.98, 0.99, 0.997, 0.999]}}
  - {method: sgp, label: Scaled, grid: {threshold: [0.997, 0.999, 0.9999], sgp_alpha: [3, 30, 300]}}
  - {method: ridge, label: Ridge, grid: {ridge_strength: [0.1, 1, 10, 100, 1000]}}
  - {method: kron, label: Kronecker, probe: gaussian, temperature: 1, grid: {kron_strength: [100, 1000, 10000, 100000, 1000000]}}
