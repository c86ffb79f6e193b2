# Figure 3: how little two tasks' activations overlap, against the dropout's alpha.
benchmark: permuted-mnist
experiences: 2
seeds: 5
methods:
  - {method: gpm+k+hd, label: alpha=0, alpha: 0}
  - {method: gpm+k+hd, label: alpha=0.25, alpha: 0.25}
  - {method: gpm+k+hd, label: alpha=0.75, alpha: 0.75}
  - {method: gpm+k+hd, label: alpha=1.5, alpha: 1.5}
  - {method: gpm+k+hd, label: alpha=3, alpha: 3}
  - {method: gpm+k+hd, label: alpha=6, alpha: 6}
