# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: swiss-roll
er_memory: 500
model_options:
  sizes: [2, 256, 256, 2]
curve_seeds: 0
methods:
- {method: der, lr: 0.05, der_alpha: 0.0333, label: DER++, seeds: 3}
- {method: er-ace, lr: 0.1, label: ER-ACE}
- {method: lwf, lr: 0.02, lwf_alpha: 1.0, label: LwF}
