"""The settings of a run: the training settings, and those that the registered parts declare."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from ..methods.projection import CaptureSettings
from ..methods.registry import PARTS, is_user_defined
from . import limits
from .field_types import CaseFolded, Count, FractionBelowOne, NonNegativeNumber, Number, StrictModel

_EpochCount = Annotated[Count, Field(le=limits.MAX_EPOCHS)]
# Maps a setting to the one that replaces it for the first experience.
FIRST_EXPERIENCE_SETTINGS = {"epochs": "first_epochs", "lr": "first_lr", "weight_decay": "first_weight_decay"}
# A run omits these when they are None, which keeps the names of the runs that were stored without them.
OPTIONAL_SETTINGS = (*FIRST_EXPERIENCE_SETTINGS.values(), "gradient_clip_norm")


class TrainingSettings(StrictModel):
    """The settings that every method uses. A benchmark's preset overrides some of these defaults."""

    optimizer: Annotated[Literal["sgd", "adam"], CaseFolded] = "sgd"
    lr: NonNegativeNumber = 0.05
    momentum: FractionBelowOne = 0.0
    weight_decay: NonNegativeNumber = 0.0
    schedule: Annotated[Literal["constant", "linear", "cosine", "plateau"], CaseFolded] = "constant"
    epochs: _EpochCount = 1
    batch_size: Count = 64
    first_epochs: _EpochCount | None = None
    first_lr: NonNegativeNumber | None = None
    first_weight_decay: NonNegativeNumber | None = None
    gradient_clip_norm: Annotated[Number, Field(gt=0)] | None = None


def _collect_part_fields() -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for part in PARTS.values():
        for name, field in part.settings.model_fields.items():
            if name in fields and fields[name][1].default != field.default:
                raise TypeError(
                    f"'{part.name}' declares {name} with a different default than an earlier part. Rename it."
                )
            fields[name] = (field.annotation, field)
    return fields


if TYPE_CHECKING:
    _Declared = TrainingSettings
else:
    _Declared = create_model("_Declared", __base__=TrainingSettings, **_collect_part_fields())
_ALTERNATIVES = [part.alternatives for part in PARTS.values() if part.alternatives]


class Settings(_Declared):
    """The union of all settings, as set for a study or for one of its methods."""

    @model_validator(mode="after")
    def _validate_alternatives(self) -> Self:
        for pair in _ALTERNATIVES:
            if all(name in self.model_fields_set and getattr(self, name) is not None for name in pair):
                raise ValueError(f"Give either {pair[0]} or {pair[1]}, not both.")
        return self

    def get_explicit_settings(self) -> dict[str, Any]:
        """Returns the explicitly set values. Setting one of two mutually exclusive settings clears the other."""
        explicit = self.model_dump(include=self.model_fields_set & Settings.model_fields.keys())
        for pair in _ALTERNATIVES:
            if any(explicit.get(name) is not None for name in pair):
                explicit = dict.fromkeys(pair) | explicit
        return explicit


def list_used_settings(parts: Iterable[str]) -> list[str]:
    # A user-defined part may be a rule, which uses `CaptureSettings` like the built-in rules.
    models: list[type[StrictModel]] = [
        CaptureSettings if is_user_defined(part) else PARTS[part].settings for part in parts
    ]
    models.insert(0, TrainingSettings)
    return list(dict.fromkeys(name for model in models for name in model.model_fields))
