"""Migrations of a study's result files."""

from typing import Any


def upgrade_v1_run(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had no checksums of a run's inputs."""
    return stored | {"inputs": None}


def upgrade_v1_rows(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had one label for each group of runs, and its tables did not highlight the best value."""
    rows = stored.get("rows")
    if isinstance(rows, dict) and all(isinstance(caption, dict) for caption in rows.values()):
        rows = [caption | {"group": group} for group, caption in rows.items()]
    return stored | {"rows": rows, "table": {"mark_best": False}}
