"""One row of a study: a method, its setting overrides, and its tuning grid."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from ..methods.registry import is_user_defined, parse_parts
from . import limits
from .field_types import Count, normalize_key, normalize_keys, parse_model, split_comma_list
from .settings import Settings, list_used_settings
from .table import Published

OPTION_PREFIX = "options."  # the prefix of grid keys that are arguments of a user-defined part
Seeds = Annotated[Count, Field(le=limits.MAX_SEEDS)]


def _expand_published_score(value: Any) -> Any:
    return {"acc": value} if isinstance(value, int | float | str) else value


class Method(Settings):
    """A method with its setting overrides.

    Attributes:
        options: Arguments for the method's user-defined parts.
        model: Replaces the study's `model` and `model_options` for this method.
        model_options: Arguments for `model`. Without `model`, they are merged over the study's.
    """

    method: str
    label: str | None = None
    seeds: Seeds | None = None
    published: Annotated[Published | None, BeforeValidator(_expand_published_score)] = None
    options: dict[str, Any] = Field(default_factory=dict)
    model: str | None = None
    model_options: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] | None = None
    tune: bool = True

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, data: Any) -> Any:
        """If the method has a user-defined part, moves the keys that the study does not use into `options`."""
        if not isinstance(data, Mapping):
            return data
        normalized = {normalize_key(key): value for key, value in data.items()}
        method, options = normalized.get("method"), normalized.get("options", {})
        if isinstance(method, str) and is_user_defined(method) and isinstance(options, Mapping):
            known = {
                *list_used_settings(parse_parts(method)),
                *(cls.model_fields.keys() - Settings.model_fields.keys()),
            }
            extra_options = {key: value for key, value in data.items() if normalize_key(key) not in known}
            if duplicates := sorted(extra_options.keys() & options.keys()):
                raise ValueError(f"The key '{duplicates[0]}' is given twice.")
            if extra_options:
                known_entries = {key: value for key, value in data.items() if normalize_key(key) in known - {"options"}}
                data = known_entries | {"options": {**options, **extra_options}}
        return normalize_keys(data, cls.model_fields)

    @field_validator("grid")
    @classmethod
    def _validate_grid(cls, grid: dict[str, list[Any]] | None, info: ValidationInfo) -> dict[str, list[Any]] | None:
        if grid is None:
            return None
        if (size := math.prod(map(len, grid.values()))) > limits.MAX_GRID_POINTS:
            raise ValueError(f"A grid can have {limits.MAX_GRID_POINTS:,} points, not {size:,}. Remove some values.")
        parts = parse_parts(info.data.get("method", "naive"))
        used_settings, options = list_used_settings(parts), info.data.get("options", {})
        validated: dict[str, list[Any]] = {}
        for key, values in grid.items():
            if key.startswith(OPTION_PREFIX) or (
                any(map(is_user_defined, parts)) and (key in options or normalize_key(key) not in used_settings)
            ):
                name = OPTION_PREFIX + key.removeprefix(OPTION_PREFIX)
            else:
                (name,) = normalize_keys({key: None}, Settings.model_fields)
                values = [getattr(parse_model(Settings, {name: value}), name) for value in values]
            if name in validated:
                raise ValueError(f"The key '{name}' is given twice.")
            validated[name] = list({repr(value): value for value in values}.values())
        return validated

    @model_validator(mode="after")
    def _validate_settings_are_used(self) -> Self:
        used_settings, has_user_part = list_used_settings(self.parts), any(map(is_user_defined, self.parts))
        for name in [
            *self.get_explicit_settings(),
            *(self.grid or ()),
            *(OPTION_PREFIX + name for name in self.options),
        ]:
            if name not in used_settings and not (has_user_part and name.startswith(OPTION_PREFIX)):
                raise ValueError(
                    f"The method '{self.method}' does not use {name}. It uses: {', '.join(used_settings)}."
                )
        return self

    @property
    def parts(self) -> tuple[str, ...]:
        return parse_parts(self.method)

    @property
    def title(self) -> str:
        return self.label or "+".join(self.parts)

    @property
    def has_own_model(self) -> bool:
        return bool(self.model or self.model_options)

    def apply_grid_point(self, point: dict[str, Any]) -> "Method":
        """Returns a copy of this method with the values of the grid point `point`."""
        options = {
            key.removeprefix(OPTION_PREFIX): value for key, value in point.items() if key.startswith(OPTION_PREFIX)
        }
        settings = parse_model(
            Settings, {key: value for key, value in point.items() if not key.startswith(OPTION_PREFIX)}
        )
        changes = settings.get_explicit_settings() | ({"options": self.options | options} if options else {})
        return parse_model(Method, self.model_dump(exclude_unset=True) | changes)


def normalize_method_entries(value: Any) -> Any:
    """Expands a method name to an entry, and "a, b" to a list of entries."""
    entries = split_comma_list(value)
    if not isinstance(entries, list):
        return entries
    if len(entries) > limits.MAX_METHODS:
        raise ValueError(f"A study can have {limits.MAX_METHODS:,} methods. Split it.")
    return [{"method": entry} if isinstance(entry, str) else entry for entry in entries]
