# Table 2, SuperDog-40: the six combinations at a common threshold, then rules and baselines, each tuned.
# Methods with a memory keep 25 photos a task. At 100 a task, replay stores as many bytes as GPM.
# EWC tried its smallest penalty at the larger rate, and the other two at the smaller one.
benchmark: superdog40
model_options: {fast: true}
methods:
  - {method: naive, label: Naive, tune: false}
  - {method: gpm, label: GPM, tune: false, published: {acc: 39.66, bwt: -29.88}}
  - {method: gpm+k, label: GPM+K, tune: false, published: {acc: 37.91, bwt: -25.73}}
  - {method: gpm+rd, label: GPM+RD, tune: false, published: {acc: 38.72, bwt: -32.61}}
  - {method: gpm+hd, label: GPM+HD, tune: false, published: {acc: 42.82, bwt: -26.60}}
  - {method: gpm+k+rd, label: GPM+K+RD, tune: false, published: {acc: 36.73, bwt: -24.28}}
  - {method: gpm+k+hd, label: GPM+K+HD, tune: false, published: {acc: 42.58, bwt: -23.17}}
  - {method: naive, label: "Naive, tuned", grid: {lr: [0.003, 0.008, 0.02]}}
  - {method: gpm, label: "GPM, tuned", grid: {threshold: [0.9, 0.95, 0.97, 0.982]}}
  - {method: ridge, label: Ridge, grid: {ridge_strength: [1, 3, 10]}}
  - {method: ewc, label: EWC, grid: {lr: [0.003, 0.02], ewc_lambda: [3, 30, 300]}}
  - {method: er, label: Replay, grid: {lr: [0.00128, 0.0032, 0.008, 0.02, 0.04, 0.08]}}
  - {method: er, label: "Replay, 100 a task", er_memory: 800, lr: 0.04, tune: false}
  - {method: gem, label: GEM, grid: {lr: [0.01, 0.02, 0.04]}}
  - {method: agem, label: A-GEM, grid: {lr: [0.01, 0.02, 0.04]}}
