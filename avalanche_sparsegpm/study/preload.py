"""Importing this module imports Avalanche without garbage collection, which would take a fifth of that time.

The libraries' objects are then frozen, so that later collections skip them, and forked workers share their pages.
"""

import gc
import sys

if gc.isenabled() and "avalanche" not in sys.modules:
    gc.disable()
    try:
        import avalanche.training  # noqa: F401

        gc.freeze()
    finally:
        gc.enable()
