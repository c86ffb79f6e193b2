# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: permuted-mnist
lr: 0.1
batch_size: 128
experiences: 10
methods:
- {method: gpm, lr: 0.1, threshold: 0.88, label: Dense}
- {method: gpm+iht, lr: 0.1, threshold: 0.88, sparsity: 0.5, label: 50% zeros}
- {method: gpm+iht, lr: 0.1, threshold: 0.88, sparsity: 0.8, label: 80% zeros}
- {method: gpm+iht, lr: 0.1, threshold: 0.92, sparsity: 0.9, label: 90% zeros}
