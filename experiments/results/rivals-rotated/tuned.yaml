# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: rotated-mnist
er_memory: 500
curve_seeds: 0
folder: ../../snap-a/pending
methods:
- {method: der, lr: 0.05, der_alpha: 0.3, label: DER++}
- {method: er-ace, lr: 0.05, label: ER-ACE}
- {method: lwf, lr: 0.05, lwf_alpha: 3.0, label: LwF}
