# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: permuted-mnist
benchmark_options: {train_size: 15000}
experiences: 20
seeds: 3
curve_seeds: 0
folder: ../../snap-a/pending
methods:
- {method: gpm, samples: 125, threshold: 0.97, label: '125 samples, threshold 0.97'}
- {method: gpm, samples: 2000, threshold: 0.97, label: '2,000 samples, threshold 0.97'}
- {method: gpm, lr: 0.05, samples: 125, threshold: 0.85, label: '125 samples, tuned'}
- {method: gpm, lr: 0.05, samples: 2000, threshold: 0.8, label: '2,000 samples, tuned'}
