# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: permuted-mnist
lr: 0.1
batch_size: 128
er_memory: 5120
experiences: 20
seeds: 3
curve_seeds: 1
methods:
- {method: naive, lr: 0.006, label: Naive}
- {method: joint, lr: 0.2, label: Joint}
- method: ewc
  lr: 0.004
  ewc_lambda: 30.0
  label: EWC
  published: {acc: 64.53, bwt: -24.7}
- method: er
  lr: 0.1
  label: Replay
  published: {acc: 78.63, bwt: -21.81}
- method: gem
  lr: 0.04
  gem_strength: 0.5
  label: GEM
  seeds: 1
  published: {acc: 91.28, bwt: -8.07}
- method: agem
  lr: 0.015
  label: A-GEM
  published: {acc: 85.54, bwt: -14.33}
- method: gpm
  lr: 0.1
  threshold: 0.88
  label: GPM
  published: {acc: 81.23, bwt: -14.7}
- method: gpm+k+hd
  lr: 0.1
  threshold: 0.65
  label: GPM+K+HD
  published: {acc: 89.74, bwt: -1.62}
- {method: sgp, lr: 0.1, threshold: 0.85, sgp_alpha: 1.0, label: Scaled}
- {method: ridge, lr: 0.1, ridge_strength: 1.0, label: Ridge}
- {method: kron, lr: 0.1, kron_strength: 2.0, temperature: 4.0, label: Kronecker}
- {method: retain, label: Retention}
