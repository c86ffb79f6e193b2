# Split MNIST on the network of Zeng et al. (2019).
benchmark: split-mnist
model_options: {sizes: [784, 800, 10]}
seeds: 3
curve_seeds: 0
methods: [{method: retain, label: Retention}]
