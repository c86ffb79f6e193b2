# How the number of captured samples moves GPM: at one threshold, and with the threshold tuned for each number.
benchmark: permuted-mnist
experiences: 20
benchmark_options: {train_size: 15000}
seeds: 3
curve_seeds: 0
budget: 4
methods:
  - {method: gpm, label: "125 samples, threshold 0.97", samples: 125, threshold: 0.97, tune: false}
  - {method: gpm, label: "2,000 samples, threshold 0.97", samples: 2000, threshold: 0.97, tune: false}
  - {method: gpm, label: "125 samples, tuned", samples: 125, grid: {lr: [0.05], threshold: [0.85, 0.93, 0.97]}}
  - {method: gpm, label: "2,000 samples, tuned", samples: 2000, grid: {lr: [0.05], threshold: [0.8, 0.88, 0.95]}}
