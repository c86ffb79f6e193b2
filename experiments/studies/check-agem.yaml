# A-GEM under the protocol of ContinualAI/continual-learning-baselines.
benchmark: permuted-mnist
experiences: 17
model_options: {sizes: [784, 256, 256, 10], bias: true}
lr: 0.1
batch_size: 10
methods:
  - {method: agem, label: "A-GEM, 17 tasks", agem_patterns: 250, agem_sample_size: 256, published: 81}
