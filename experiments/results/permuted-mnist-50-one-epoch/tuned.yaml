# Settings chosen on the validation stream by `sparsegpm tune`.
benchmark: permuted-mnist
experiences: 50
methods:
- method: gpm+k+hd
  label: GPM+K+HD
  published: {acc: 61.09, bwt: -21.57}
  threshold: 0.65
- method: gpm
  label: GPM
  published: {acc: 36.56, bwt: -54.28}
  threshold: 0.8
