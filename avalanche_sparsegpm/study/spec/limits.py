"""Upper limits on the values in a study. They are far above typical use, and docs/running.md lists them."""

MAX_FILE_BYTES = 256_000
MAX_YAML_VALUES = 100_000  # after alias expansion
MAX_YAML_DEPTH = 32
MAX_COUNT = 10**9  # for any integer without a specific limit
MAX_EXPERIENCES = 5_000
MAX_EPOCHS = 100_000
MAX_SEEDS = 1_000
MAX_METHODS = 1_000
MAX_RUNS = 20_000
MAX_BUDGET = 500
MAX_GRID_POINTS = 1_000_000
MAX_JOBS = 1_024
MAX_IMAGE_SIZE = 4_096
