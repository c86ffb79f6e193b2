"""The upgrades of the states that release 0.2.0 stored for `Retention`, its plugin and the closed-form head."""

from typing import Any

_FEATURE_KEY, _FEATURE_WEIGHT = "feature_importance", 0.3 / 4


def _merge_eigenvalue_tables(block: dict[str, Any]) -> dict[str, Any]:
    """Under `Combined`, each key has the rule's index as a prefix."""
    merged = dict(block)
    for prefix in [key.removesuffix(_FEATURE_KEY) for key in block if key.endswith(_FEATURE_KEY)]:
        if (depth := block.get(f"{prefix}depth")) is not None:  # otherwise a user-defined rule has this key
            merged[f"{prefix}importance"] = block[f"{prefix}importance"] + _FEATURE_WEIGHT * merged.pop(
                prefix + _FEATURE_KEY
            )
            merged[f"{prefix}depth"] = 2 * depth if depth > 1 else depth  # it counted layers in sixes, not threes
    return merged


def upgrade_v2_memory(state: dict[str, Any]) -> dict[str, Any]:
    """Version 2 had separate EKFAC eigenvalues for the outputs and for the features."""
    layers = state["states"].items()
    return state | {"states": {name: [_merge_eigenvalue_tables(block) for block in blocks] for name, blocks in layers}}


def upgrade_v1_head(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 gave each class of each task weight 1, and kept the covariance of the drift's residuals apart."""
    sums = state["sums"] and state["sums"] | {"moment": state["sums"]["moment"] + state["sums"]["noise"]}
    return state | {"sums": sums, "pretrained": False, "unit_weights": sums is not None}


def upgrade_v1_plugin(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had no mixture, so its experiences keep the whole penalty and frozen running statistics."""
    import torch  # the command line reads this package without importing torch

    distillation = {"format": "distillation", "version": 1, "experiences": 0, "sample_count": 0.0}
    distillation |= {"class_counts": torch.zeros(0), "errors": torch.zeros(3), "mixture": None}
    has_experiences = bool(state["memory"]["experiences"])
    return state | {"distillation": distillation, "freezes_statistics": has_experiences, "bypassed": False}
