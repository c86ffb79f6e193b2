# RetentionPlugin() on the paper's network. The tuned rules are in swiss-roll.yaml.
benchmark: swiss-roll
model_options: {sizes: [2, 1024, 1024, 2]}
epochs: 20
lr: 0.05
curve_seeds: 0
methods: [{method: retain, label: Retention}]
