# EWC under the protocol of ContinualAI/continual-learning-baselines.
benchmark: permuted-mnist
experiences: 10
model_options: {sizes: [784, 512, 10], bias: true}
lr: 0.001
epochs: 10
batch_size: 256
methods:
  - {method: ewc, label: "EWC, 10 tasks", ewc_lambda: 1, published: 83}
