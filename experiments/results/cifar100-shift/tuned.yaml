# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: cifar100-shift
model_options: {fast: true}
methods:
- {method: naive, label: Naive}
- method: gpm
  label: GPM
  published: {acc: 28.84, bwt: -22.51}
- method: gpm+k
  label: GPM+K
  published: {acc: 26.57, bwt: -18.6}
- method: gpm+rd
  label: GPM+RD
  published: {acc: 24.86, bwt: -23.34}
- method: gpm+hd
  label: GPM+HD
  published: {acc: 32.11, bwt: -11.09}
- method: gpm+k+rd
  label: GPM+K+RD
  published: {acc: 17.55, bwt: -11.87}
- method: gpm+k+hd
  label: GPM+K+HD
  published: {acc: 29.77, bwt: -9.55}
- {method: gpm, label: 'GPM, tuned', threshold: 0.97}
- {method: ridge, label: Ridge, ridge_strength: 10.0}
- {method: kron, label: Kronecker, temperature: 4, kron_strength: 10.0}
