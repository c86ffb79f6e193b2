benchmark: swiss-roll
experiences: 3
epochs: 2
benchmark_options: {train_size: 24, test_size: 16}
model_options: {sizes: [2, 8, 2]}
batch_size: 8
k: 4
methods:
  - {method: gpm+k+hd+agem, label: "A & B_1", schedule: linear, agem_sample_size: 6, published: 36.56}
  - {method: kron+gem, schedule: plateau, temperature: 1}
  - {method: ewc+er, seeds: 2}
