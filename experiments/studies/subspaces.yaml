# Figure 2: how many dimensions the hidden activations span after training on MNIST.
benchmark: permuted-mnist
experiences: 1
seeds: 5
methods:
  - {method: naive, label: Dense}
  - {method: k, label: k=32}
  - {method: k, label: k=8, k: 8}
