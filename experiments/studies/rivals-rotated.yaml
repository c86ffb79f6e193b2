# Methods that store samples or a copy of the model, on the stream of retention-small-rotated.yaml.
benchmark: rotated-mnist
curve_seeds: 0
er_memory: 500
methods:
  - {method: der, label: DER++, seeds: 3}
  - {method: er-ace, label: ER-ACE}
  - {method: lwf, label: LwF}
