# RetentionPlugin() as it comes. The tuned rules are in superdog40.yaml.
benchmark: superdog40
model_options: {fast: true}
methods: [{method: retain, label: Retention}]
