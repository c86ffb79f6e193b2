benchmark: swiss-roll
experiences: 3
epochs: 2
benchmark_options: {train_size: 24, test_size: 16}
model_options: {sizes: [2, 8, 2]}
batch_size: 8
methods:
  - retain
  - ridge+head
