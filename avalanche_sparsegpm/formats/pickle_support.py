"""Pickling the package's objects as versioned dictionaries with literal keys, without their live helpers."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from . import v1_migration
from .aliases import PACKAGE_NAME
from .versions import CHECKPOINT_VERSION, check_checkpoint_version

_VERSION_KEY = "sparsegpm version"  # not a valid attribute name

# Entry i upgrades the keys of version i + 1 to version i + 2.
_UPGRADES: list[Callable[[type, dict[str, Any]], dict[str, Any]]] = [v1_migration.upgrade_attributes]


def collect_stored_fields(cls: type) -> dict[str, str]:
    """Merges `stored_fields` over the method resolution order of `cls`."""
    return {key: name for base in reversed(cls.__mro__) for key, name in vars(base).get("stored_fields", {}).items()}


class Stored:
    """The base class of every object that may be pickled.

    A new attribute needs an entry in `stored_fields` or `not_stored`, and a class-level default for older pickles.
    To rename one, change its value in `stored_fields` and keep the key. Any other change needs a higher
    `CHECKPOINT_VERSION` and an entry in `_UPGRADES`.

    Undeclared attributes are stored under their own names if they are public or the class is user-defined.

    Attributes:
        stored_type: A literal identifier of the class, for upgrade steps and rule states. It is not inherited.
        stored_fields: Maps each key in a pickle to its attribute. Merged over the base classes.
        not_stored: Attributes that are rebuilt, or take the class default, after loading. Merged likewise.
    """

    stored_type: ClassVar[str]
    stored_fields: ClassVar[dict[str, str]] = {}
    not_stored: ClassVar[tuple[str, ...]] = ()

    def get_stored_attributes(self) -> dict[str, Any]:
        """Returns the values to pickle, by stored key."""
        excluded = {name for cls in type(self).__mro__ for name in vars(cls).get("not_stored", ())}
        keys = {name: key for key, name in collect_stored_fields(type(self)).items()}
        _reject_private_names(type(self), vars(self).keys() - keys.keys() - excluded, "pickle")
        return {keys.get(name, name): value for name, value in vars(self).items() if name not in excluded}

    def restore_attributes(self, attributes: dict[str, Any]) -> None:
        """Sets the values that `attributes` holds by stored key."""
        names = collect_stored_fields(type(self))
        _reject_private_names(type(self), attributes.keys() - names.keys(), "unpickle")
        vars(self).update({names.get(key, key): value for key, value in attributes.items()})

    def __getstate__(self) -> dict[str, Any]:
        return {_VERSION_KEY: CHECKPOINT_VERSION} | self.get_stored_attributes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = dict(state)
        version = check_checkpoint_version(attributes.pop(_VERSION_KEY, 1))
        for upgrade in _UPGRADES[version - 1 :]:
            attributes = upgrade(type(self), attributes)
        self.restore_attributes(attributes)


def _reject_private_names(cls: type, undeclared_names: Iterable[str], operation: str) -> None:
    """In a built-in class, an undeclared private name is state that the class default would silently replace."""
    private_names = sorted(name for name in undeclared_names if name.startswith("_") and not name.endswith("__"))
    if private_names and cls.__module__.startswith(f"{PACKAGE_NAME}."):
        raise ValueError(
            f"Cannot {operation} {cls.__name__}: its stored_fields do not declare {private_names}. "
            "Give your own attributes public names, or set them on a subclass."
        )
