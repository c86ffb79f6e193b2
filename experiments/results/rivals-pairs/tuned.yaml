# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: pairs-mnist
er_memory: 500
curve_seeds: 0
methods:
- {method: der, lr: 0.05, der_alpha: 0.1, label: DER++, seeds: 3}
- {method: er-ace, lr: 0.2, label: ER-ACE}
- {method: lwf, lr: 0.05, lwf_alpha: 9.0, label: LwF}
