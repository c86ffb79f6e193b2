"""The directory for files that can be recomputed."""

import os
from pathlib import Path


def get_cache_directory() -> Path:
    return Path(os.environ.get("SPARSEGPM_CACHE") or Path.home() / ".cache" / "avalanche_sparsegpm")
