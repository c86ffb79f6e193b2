# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: swiss-roll
model_options:
  sizes: [2, 256, 256, 2]
epochs: 10
lr: 0.1
seeds: 3
curve_seeds: 1
methods:
- {method: naive, label: Naive, lr: 0.002}
- {method: ewc, label: EWC, ewc_lambda: 10000.0}
- {method: er, label: Replay, lr: 0.2}
- {method: gem, label: GEM, lr: 0.003, gem_strength: 0.0}
- {method: agem, label: A-GEM, lr: 0.008}
- {method: gpm, label: GPM, threshold: 0.999}
- {method: gpm+k, label: GPM+K, threshold: 0.99}
- {method: sgp, label: Scaled, threshold: 0.999, sgp_alpha: 30.0}
- {method: ridge, label: Ridge, ridge_strength: 100.0}
- {method: kron, label: Kronecker, probe: gaussian, temperature: 1, kron_strength: 100000.0}
