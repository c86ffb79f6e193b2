# Ten multi-head tasks. GPM follows the protocol of Saha et al. (2021).
# Scaled starts at the rate of Saha and Roy (2023), and Retention at that of validation/split-cifar100.yaml.
benchmark: split-cifar100
model_options: {fast: true}
methods:
  - {method: gpm, label: GPM, published: 72.48}
  - {method: sgp, label: Scaled, epochs: 40}
  - {method: retain, label: Retention, lr: 0.05, schedule: linear, epochs: 30}
