# RetentionPlugin() under the recipe that Kronecker has in permuted-mnist-50.yaml.
benchmark: permuted-mnist
momentum: 0.9
schedule: linear
experiences: 50
epochs: 3
batch_size: 256
curve_seeds: 0
methods: [{method: retain, label: Retention}]
