"""Upgrading the attributes of version-1 pickles to version 2.

Version 1 pickled live helper objects. They load as `LegacyObject`, from which the upgrade steps extract the
learned state. Every attribute and key read here is a version-1 name.
"""

from collections.abc import Callable
from typing import Any

_WARNING_TOPICS = {"Frozen": "frozen", "Full,": "full", "Thresholding": "emptied", "No": "no freedom"}

# Version-2 key: version-1 attribute.
_CONSTRAINT_FIELDS = {
    "anchor": "anchor",
    "proposed_and_kept": "_proposed_and_kept",
    "corrected": "_corrected",
    "steps": "_steps",
    "gradient_sum": "_gradient_sum",
    "step_sum": "_step_sum",
}
# Upgraded to None, which keeps the value that a new constraint computes from the current weights.
_ABSENT_CONSTRAINT_KEYS = ("accepted", "furthest", "sparse", "start")


class LegacyObject:
    """Holds the attributes of a version-1 helper object whose class no longer exists."""

    def __new__(cls, *fields: Any) -> "LegacyObject":
        return super().__new__(cls)


def upgrade_attributes(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """Upgrades the `attributes` of a version-1 instance of `cls` in place, and returns them."""
    for base in cls.__mro__:
        stored_type = vars(base).get("stored_type", "")
        if stored_type in _UPGRADES:
            _UPGRADES[stored_type](attributes)
        _drop_keys(attributes, *_OBSOLETE_KEYS.get(stored_type, ()))
    return attributes


def _drop_keys(attributes: dict[str, Any], *keys: str) -> None:
    for key in keys:
        attributes.pop(key, None)


def _upgrade_warning_registry(attributes: dict[str, Any]) -> None:
    attributes["_said"] = {(_WARNING_TOPICS[message.split()[0]], name) for message, name in attributes["_said"]}


def _upgrade_projection_memory(attributes: dict[str, Any]) -> None:
    learned = {name: attributes.pop(name) for name in ("experiences", "states")}
    attributes["state"] = {"format": "projection memory", "version": 1} | vars(attributes.pop("coverage")) | learned


def _upgrade_gate_method(attributes: dict[str, Any]) -> None:
    attributes["_sites"] = list(attributes.pop("gates"))


def _upgrade_gpm_plugin(attributes: dict[str, Any]) -> None:
    guard = attributes.pop("guard")
    if guard is not None and attributes["_open_task"] is not None:
        attributes["_paused"] = _extract_constraint_set_state(guard)


def _extract_constraint_set_state(guard: Any) -> dict[str, Any]:
    """Omits the frozen tensors, because between two chunks the model holds their values."""
    projected_momentum_ids = {id(path._projection) for path in guard.shortcuts if path._momentum_projected}
    constraints = {}
    for name, constraint in guard.constraints.items():
        state = {key: vars(constraint).get(attribute) for key, attribute in _CONSTRAINT_FIELDS.items()}
        state |= dict.fromkeys(_ABSENT_CONSTRAINT_KEYS)
        if guard._sparsify is not None and hasattr(constraint, "gain") and constraint.gain.hard:
            state |= {"accepted": constraint._accepted, "sparse": True}
        constraints[name] = state | {"momentum_projected": id(constraint) in projected_momentum_ids}
    sparse = guard._sparsify is not None
    return {"steps": guard._steps, "sparse": sparse, "constraints": constraints, "held": {}, "statistics": {}}


# Both tables are keyed by `Stored.stored_type`.
_OBSOLETE_KEYS = {
    "Gate": ("counts",),
    "ModuleGates": ("position",),
    "GateMethod": ("_tally", "_tallied"),
    "IHTPlugin": ("_pools", "_gpm", "_freedom_unlogged"),
    "GPMPlugin": ("_statistics", "_step_pending", "_previewed"),
    "Recorder": ("_loss", "_hits", "_sizes"),
    "Plateau": ("_waited", "_best_loss", "_best_weights", "_halvings"),
}
_UPGRADES: dict[str, Callable[[dict[str, Any]], None]] = {
    "Notices": _upgrade_warning_registry,
    "ProjectionMemory": _upgrade_projection_memory,
    "GateMethod": _upgrade_gate_method,
    "GPMPlugin": _upgrade_gpm_plugin,
}
