# `sparsegpm tune --budget 3` on this shorter stream chooses Retention's learning rate for ../split-cifar100.yaml.
benchmark: split-cifar100
experiences: 2
model_options: {fast: true}
methods:
  - {method: retain, label: Retention, schedule: linear, epochs: 6, grid: {lr: [0.025, 0.05, 0.1]}}
