# GEM under the five-task protocol of ContinualAI/continual-learning-baselines.
benchmark: permuted-mnist
experiences: 5
model_options: {sizes: [784, 100, 100, 10], bias: true}
lr: 0.1
batch_size: 10
methods:
  - {method: gem, label: "GEM, 5 tasks", gem_patterns: 1000, gem_strength: 0.5, published: 93}
