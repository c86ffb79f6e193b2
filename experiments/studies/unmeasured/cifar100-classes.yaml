# Class-incremental CIFAR-100 from scratch, with the benchmark's defaults. It needs a GPU, and has not been run.
benchmark: cifar100-classes
columns: acc, bwt, aia, n, time, stored
methods:
  - {method: naive, label: Naive}
  - {method: frozen, label: Frozen backbone}
  - {method: lwf+head, label: LwF + head}
  - {method: gpm+head, label: GPM + head}
  - {method: er, label: "Replay, 2,000 samples"}
  - {method: der, label: "DER++, 2,000 samples"}
  - {method: retain, label: Retention}
  - {method: joint, label: Joint}
