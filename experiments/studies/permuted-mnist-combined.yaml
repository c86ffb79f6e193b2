# Each baseline with our three plugins added, at the settings that were chosen for the parts alone.
benchmark: permuted-mnist
experiences: 20
curve_seeds: 0
batch_size: 128
lr: 0.1
er_memory: 5120
threshold: 0.65
methods:
  - {method: gpm+k+hd+ewc, label: GPM+K+HD+EWC, ewc_lambda: 30.0}
  - {method: gpm+k+hd+er, label: GPM+K+HD+Replay}
  - {method: gpm+k+hd+gem, label: GPM+K+HD+GEM, gem_strength: 0.5}
  - {method: gpm+k+hd+agem, label: GPM+K+HD+A-GEM}
