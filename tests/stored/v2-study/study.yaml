benchmark: swiss-roll
experiences: 3
epochs: 2
benchmark_options: {train_size: 24, test_size: 16}
model_options: {sizes: [2, 8, 2]}
batch_size: 8
methods:
  - {method: gpm+k+hd+agem, k: 4, schedule: linear, agem_sample_size: 6}
  - {method: kron+gem, schedule: plateau}
  - {method: sgp+iht+si, sparsity: 0.2}
  - der
  - er-ace
