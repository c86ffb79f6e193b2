# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: superdog40
model_options: {fast: true}
methods:
- {method: naive, label: Naive}
- method: gpm
  label: GPM
  published: {acc: 39.66, bwt: -29.88}
- method: gpm+k
  label: GPM+K
  published: {acc: 37.91, bwt: -25.73}
- method: gpm+rd
  label: GPM+RD
  published: {acc: 38.72, bwt: -32.61}
- method: gpm+hd
  label: GPM+HD
  published: {acc: 42.82, bwt: -26.6}
- method: gpm+k+rd
  label: GPM+K+RD
  published: {acc: 36.73, bwt: -24.28}
- method: gpm+k+hd
  label: GPM+K+HD
  published: {acc: 42.58, bwt: -23.17}
- {method: naive, lr: 0.003, label: 'Naive, tuned'}
- {method: gpm, lr: 0.02, threshold: 0.97, label: 'GPM, tuned'}
- {method: ridge, lr: 0.02, ridge_strength: 10.0, label: Ridge}
- {method: ewc, lr: 0.02, ewc_lambda: 3.0, label: EWC}
- {method: er, lr: 0.0032, label: Replay}
- {method: er, lr: 0.04, er_memory: 800, label: 'Replay, 100 a task'}
- {method: gem, lr: 0.01, gem_strength: 0.5, label: GEM}
- {method: agem, lr: 0.02, label: A-GEM}
