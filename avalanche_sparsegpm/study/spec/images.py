"""The image preprocessing settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ...argument_validation import create_unknown_name_error
from . import limits
from .field_types import CaseFolded, Count, Number, StrictModel, split_comma_list

_NORMALIZATION_PRESETS = {
    "imagenet": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
    "none": {"mean": 0.0, "std": 1.0},
}
_PerChannel = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Normalization(StrictModel):
    """Statistics for pixel values from 0 to 1: one value per channel, or one for all channels."""

    mean: Annotated[list[Number], _PerChannel, Field(min_length=1)]
    std: Annotated[list[Annotated[Number, Field(gt=0)]], _PerChannel, Field(min_length=1)]

    @model_validator(mode="after")
    def _validate_channel_counts(self) -> Self:
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError("Give as many values for mean as for std.")
        return self


def _resolve_normalization_preset(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.strip().lower() not in _NORMALIZATION_PRESETS:
        raise create_unknown_name_error("normalization", value, _NORMALIZATION_PRESETS)
    return _NORMALIZATION_PRESETS[value.strip().lower()]


def _parse_augmentation_steps(value: Any) -> Any:
    return [] if value is False or str(value).strip().lower() == "none" else split_comma_list(value)


_AugmentationStep = Annotated[
    Literal["crop", "flip", "resized-crop", "affine", "cutout", "color", "autoaugment"], CaseFolded
]


class Images(StrictModel):
    """A field that is None takes its default from the model if that is a timm model, or else from the benchmark."""

    image_size: Annotated[Count, Field(le=limits.MAX_IMAGE_SIZE)] | None = None
    normalization: Annotated[Normalization, BeforeValidator(_resolve_normalization_preset)] | None = None
    augmentation: Annotated[list[_AugmentationStep], BeforeValidator(_parse_augmentation_steps)] | None = None
