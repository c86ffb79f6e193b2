# The paper's own method at 50 tasks on the paper recipe, with only the threshold tuned.
benchmark: permuted-mnist
experiences: 50
methods:
  - {method: gpm+k+hd, label: GPM+K+HD, published: {acc: 61.09, bwt: -21.57}, grid: {threshold: [0.52, 0.65, 0.72, 0.79]}}
  - {method: gpm, label: GPM, published: {acc: 36.56, bwt: -54.28}, grid: {threshold: [0.6, 0.7, 0.8, 0.87]}}
