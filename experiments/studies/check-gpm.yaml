# GPM under its authors' own protocol (Saha et al., 2021), which trains on 54,000 of the images.
benchmark: permuted-mnist
experiences: 10
validation: 0.1
model_options: {sizes: [784, 100, 100, 10]}
lr: 0.01
epochs: 5
batch_size: 10
methods:
  - {method: gpm, label: "GPM, 10 tasks", threshold: [0.95, 0.99, 0.99], samples: 300, published: 93.91}
