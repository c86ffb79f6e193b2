# Methods that store samples or a copy of the model, on the stream of retention-small-pairs.yaml.
benchmark: pairs-mnist
curve_seeds: 0
er_memory: 500
methods:
  - {method: der, label: DER++, seeds: 3}
  - {method: er-ace, label: ER-ACE}
  - {method: lwf, label: LwF}
