"""The current version of each stored format, and the reader that validates and upgrades stored dictionaries."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import result_migrations, retention_migration

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]

# The version of checkpoints and of every pickled `Stored` object. `pickle_support` applies the upgrade steps.
CHECKPOINT_VERSION = 2


def _upgrade_v1_memory(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"statistics": {}, "adapters": {}, "identity": {"latest": {}, "untrained": {}}}


def _upgrade_v1_k_winners(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"winners": {}}


def _upgrade_v1_trainer_protection(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"shared": {}, "predates_checksums": True}


# Entry i upgrades version i + 1 to version i + 2, so appending an entry increments the version.
_UPGRADES: dict[str, list[Upgrade]] = {
    "projection memory": [_upgrade_v1_memory, retention_migration.upgrade_v2_memory],
    "k-winners": [_upgrade_v1_k_winners],
    "heterogeneous dropout": [],
    "hard thresholding": [],
    "closed-form head": [retention_migration.upgrade_v1_head],
    "distillation": [],
    "retention": [retention_migration.upgrade_v1_plugin],
    "Trainer protection": [_upgrade_v1_trainer_protection],
    "Trainer retention": [],
    "sparsegpm run": [result_migrations.upgrade_v1_run],
    "sparsegpm rows": [result_migrations.upgrade_v1_rows],
    "sparsegpm table": [],
}


def get_current_version(format_name: str) -> int:
    return len(_UPGRADES[format_name]) + 1


def create_header(format_name: str) -> dict[str, Any]:
    """Returns the "format" and "version" entries of a stored dictionary."""
    return {"format": format_name, "version": get_current_version(format_name)}


def check_version(format_name: str, version: Any, max_version: int) -> int:
    """Returns `version` if this release can read it."""
    if type(version) is not int or version < 1:
        raise ValueError(f"This {format_name} is corrupt: its format version is {version!r}.")
    if version > max_version:
        raise ValueError(
            f"This {format_name} has format version {version} and this release reads up to version {max_version}. "
            "Upgrade avalanche-sparsegpm."
        )
    return version


def check_checkpoint_version(version: Any) -> int:
    """Called while a checkpoint is unpickled, before any other object in it. Checkpoints hold this name."""
    return check_version("checkpoint", version, CHECKPOINT_VERSION)


def read_versioned_state(stored: Any, format_name: str, keys: Iterable[str] = ()) -> dict[str, Any]:
    """Returns `stored` upgraded to the current version of its format, without mutating it.

    Raises:
        ValueError: It has another format, is newer than this release, or lacks one of `keys`.
    """
    stored_format = stored.get("format") if isinstance(stored, Mapping) else None
    if stored_format != format_name:
        raise ValueError(f"Expected a saved {format_name} state, but this is {stored_format or 'not a saved state'}.")
    version = check_version(f"{format_name} state", stored.get("version"), get_current_version(format_name))
    upgraded = dict(stored)
    try:
        for upgrade in _UPGRADES[format_name][version - 1 :]:
            upgraded = upgrade(upgraded)
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"This {format_name} state is corrupt: {error!r}. Load an earlier copy.") from error
    if missing_keys := [key for key in keys if key not in upgraded]:
        raise ValueError(f"This {format_name} state is incomplete: it lacks {', '.join(missing_keys)}.")
    return upgraded | create_header(format_name)
