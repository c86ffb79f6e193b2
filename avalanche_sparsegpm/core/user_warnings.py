"""Warnings that are emitted once, such as for a layer whose updates are zero."""

import warnings
from collections.abc import Iterable, Sequence

from ..formats.pickle_support import Stored

_MAX_LISTED_NAMES = 8


class ProjectionNotice(UserWarning):
    """Part of the model is frozen, has a full-rank protected subspace, or is entirely pruned."""


def format_names(names: Sequence[str]) -> str:
    """Joins `names` with commas, truncating a list longer than `_MAX_LISTED_NAMES`."""
    if len(names) <= _MAX_LISTED_NAMES:
        return ", ".join(names)
    return f"{', '.join(names[: _MAX_LISTED_NAMES // 2])} and {len(names) - _MAX_LISTED_NAMES // 2} more"


class WarningRegistry(Stored):
    """Warns about each name once per topic."""

    stored_type = "Notices"
    stored_fields = {"_said": "_emitted"}

    def __init__(self) -> None:
        self._emitted: set[tuple[str, str]] = set()

    def warn_once(self, topic: str, message: str, names: Iterable[str]) -> None:
        """Warns with `message`, whose `{}` is replaced by the `names` not yet reported for `topic`."""
        new_names = [name for name in names if (topic, name) not in self._emitted]
        if new_names:
            self._emitted.update((topic, name) for name in new_names)
            warnings.warn(message.format(format_names(new_names)), ProjectionNotice, stacklevel=2)
