# Methods that store samples or a copy of the model, on the stream of retention-small-permuted.yaml.
benchmark: permuted-mnist
experiences: 20
benchmark_options: {train_size: 15000}
model_options: {sizes: [784, 256, 256, 10], bias: true}
curve_seeds: 0
er_memory: 500
methods:
  - {method: der, label: DER++, seeds: 3}
  - {method: er-ace, label: ER-ACE}
  - {method: lwf, label: LwF}
