# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: permuted-mnist
er_memory: 500
benchmark_options: {train_size: 15000}
experiences: 20
model_options:
  sizes: [784, 256, 256, 10]
  bias: true
curve_seeds: 0
folder: ../../studies
methods:
- {method: der, lr: 0.05, der_alpha: 0.9, label: DER++, seeds: 3}
- {method: er-ace, lr: 0.1, label: ER-ACE}
- {method: lwf, lr: 0.01, lwf_alpha: 3.0, label: LwF}
