# Figures 4 and 5 on the paper's network: at a common threshold, and with each method tuned.
benchmark: swiss-roll
model_options: {sizes: [2, 1024, 1024, 2]}
epochs: 20
lr: 0.05
seeds: 3
curve_seeds: 1
methods:
  - {method: gpm, label: "GPM, threshold 0.99", tune: false}
  - {method: gpm+k, label: "GPM+K, threshold 0.99", tune: false}
  - {method: joint, label: Joint, grid: {lr: [0.025, 0.05, 0.1, 0.2]}}
  - {method: gpm, label: "GPM, tuned", grid: {threshold: [0.99, 0.997, 0.999, 0.9997]}}
  - {method: gpm+k, label: "GPM+K, tuned", grid: {threshold: [0.95, 0.98, 0.993, 0.997]}}
