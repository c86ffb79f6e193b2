# Methods that store samples or a copy of the model, on the stream of retention-small-swiss-roll.yaml.
benchmark: swiss-roll
model_options: {sizes: [2, 256, 256, 2]}
curve_seeds: 0
er_memory: 500
methods:
  - {method: der, label: DER++, seeds: 3}
  - {method: er-ace, label: ER-ACE}
  - {method: lwf, label: LwF}
