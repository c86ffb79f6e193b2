"""Seeds every global random number generator from a sequence of integers."""

import numpy as np
from avalanche.training.determinism.rng_manager import RNGManager


def seed_global_generators(*keys: int) -> None:
    RNGManager.set_random_seeds(int(np.random.SeedSequence(keys).generate_state(1)[0]))
