# RetentionPlugin() as it comes. The tuned rules are in cifar100-shift.yaml.
benchmark: cifar100-shift
methods: [{method: retain, label: Retention}]
