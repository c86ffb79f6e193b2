# Table 1, right, and Figure 6: the paper recipe at 50 tasks. The paper sets alpha = 24 / k.
benchmark: permuted-mnist
experiences: 50
seeds: 3
curve_seeds: 1
methods:
  - {method: gpm, label: GPM, published: {acc: 36.56, bwt: -54.28}}
  - {method: gpm+k, label: GPM+K, published: {acc: 54.96, bwt: -31.03}}
  - {method: gpm+rd, label: GPM+RD, published: {acc: 33.60, bwt: -50.85}}
  - {method: gpm+hd, label: GPM+HD, published: {acc: 28.30, bwt: -20.55}}
  - {method: gpm+k+rd, label: GPM+K+RD, published: {acc: 52.90, bwt: -27.52}}
  - {method: gpm+k+hd, label: GPM+K+HD, published: {acc: 61.09, bwt: -21.57}}
  - {method: gpm+k, label: "GPM+K, k=8", seeds: 1, k: 8}
  - {method: gpm+k+hd, label: "GPM+K+HD, k=8", seeds: 1, k: 8, alpha: 3}
