# Class-incremental CIFAR-100 from scratch, reduced for a CPU: 50 classes and a ResNet-10.
benchmark: cifar100-classes
experiences: 5
model_options: {n_classes: 50, widths: [32, 64, 128, 256], blocks_per_stage: 1, stem_stride: 2}
augmentation: affine, flip, color, cutout
first_epochs: 40
first_lr: 0.1
first_weight_decay: 5e-4
epochs: 12
lr: 0.02
weight_decay: 0
columns: acc, bwt, aia, n, time, stored
methods:
  - {method: naive, label: Naive}
  - {method: frozen, label: Frozen backbone}
  - {method: lwf+head, label: LwF + head}
  - {method: gpm+head, label: GPM + head}
  - {method: er, label: "Replay, 2,000 samples"}
  # 49 MB, at the 12,296 bytes that the table counts for a float32 image and its label.
  - {method: er, label: "Replay, Retention's bytes", er_memory: 3970}
  - {method: der, label: "DER++, 2,000 samples"}
  - {method: retain, label: Retention}
  - {method: joint, label: Joint}
