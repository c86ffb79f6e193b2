# Table 2, CIFAR-100: the six combinations at a common threshold, then the rules, each tuned.
benchmark: cifar100-shift
model_options: {fast: true}
methods:
  - {method: naive, label: Naive, tune: false}
  - {method: gpm, label: GPM, tune: false, published: {acc: 28.84, bwt: -22.51}}
  - {method: gpm+k, label: GPM+K, tune: false, published: {acc: 26.57, bwt: -18.60}}
  - {method: gpm+rd, label: GPM+RD, tune: false, published: {acc: 24.86, bwt: -23.34}}
  - {method: gpm+hd, label: GPM+HD, tune: false, published: {acc: 32.11, bwt: -11.09}}
  - {method: gpm+k+rd, label: GPM+K+RD, tune: false, published: {acc: 17.55, bwt: -11.87}}
  - {method: gpm+k+hd, label: GPM+K+HD, tune: false, published: {acc: 29.77, bwt: -9.55}}
  - {method: gpm, label: "GPM, tuned", grid: {threshold: [0.9, 0.97, 0.99]}}
  - {method: ridge, label: Ridge, grid: {ridge_strength: [3, 10, 30]}}
  - {method: kron, label: Kronecker, temperature: 4, grid: {kron_strength: [3, 10, 30]}}
