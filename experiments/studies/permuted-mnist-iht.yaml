# GPM with sparse weights on ten tasks, the threshold tuned at each sparsity.
benchmark: permuted-mnist
experiences: 10
batch_size: 128
lr: 0.1
methods:
  - {method: gpm, label: Dense, grid: {threshold: [0.8, 0.88, 0.95]}}
  - {method: gpm+iht, label: 50% zeros, sparsity: 0.5, grid: {threshold: [0.8, 0.88, 0.95]}}
  - {method: gpm+iht, label: 80% zeros, sparsity: 0.8, grid: {threshold: [0.7, 0.8, 0.88, 0.93]}}
  - {method: gpm+iht, label: 90% zeros, sparsity: 0.9, grid: {threshold: [0.6, 0.7, 0.8, 0.87, 0.92, 0.95]}}
