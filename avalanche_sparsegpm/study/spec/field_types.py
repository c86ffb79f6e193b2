"""The field types of study files, and the base class of their pydantic models."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ...argument_validation import create_unknown_name_error
from . import limits

Parsed = TypeVar("Parsed", bound=BaseModel)


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


def _fold_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def split_comma_list(value: Any) -> Any:
    """Splits a string such as "a, b" into a list. Other values pass through."""
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


Number = Annotated[float, BeforeValidator(_reject_boolean)]
Count = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=1, le=limits.MAX_COUNT)]
CountOrZero = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=0, le=limits.MAX_COUNT)]
PositiveFraction = Annotated[Number, Field(gt=0, le=1)]
FractionBelowOne = Annotated[Number, Field(ge=0, lt=1)]
NonNegativeNumber = Annotated[Number, Field(ge=0)]
Names = Annotated[list[str], BeforeValidator(split_comma_list)]
CaseFolded = BeforeValidator(_fold_case)


class StrictModel(BaseModel):
    """Rejects unknown keys and suggests the closest match. Keys are case-insensitive, and - equals _."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, data: Any) -> Any:
        return normalize_keys(data, cls.model_fields) if isinstance(data, Mapping) else data

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Creates an instance from the entries of `settings` that are fields of this class."""
        return cls(**{name: value for name, value in settings.items() if name in cls.model_fields})


def normalize_key(key: Any) -> str:
    return "_".join(str(key).lower().replace("-", " ").split()).replace("normalisation", "normalization")


def normalize_keys(data: Mapping[Any, Any], valid_keys: Iterable[str]) -> dict[str, Any]:
    normalized = {}
    for key, value in data.items():
        name = normalize_key(key)
        if name not in valid_keys:
            raise create_unknown_name_error("key", key, valid_keys)
        if name in normalized:
            raise ValueError(f"The key '{name}' is given twice.")
        normalized[name] = value
    return normalized


def _format_error_location(location: tuple[int | str, ...]) -> str:
    steps = [f"entry {step + 1}" if isinstance(step, int) else step for step in location]
    # pydantic also includes the union member in the location, as in "list[float]" or "constrained-float".
    return ", ".join(step for step in steps if "[" not in step and "-" not in step)


def parse_model(model_type: type[Parsed], data: Any) -> Parsed:
    """Validates `data` as a `model_type`. Raises a ValueError with one line per invalid field."""
    try:
        return model_type.model_validate(data)
    except ValidationError as error:
        messages: dict[str, str] = {}
        for detail in error.errors():
            location, message = (
                _format_error_location(detail["loc"]),
                detail["msg"].removeprefix("Value error, ").removesuffix("."),
            )
            if detail["type"] == "literal_error":
                choices = detail["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
                message = str(create_unknown_name_error("value", detail["input"], choices)).removesuffix(".")
            elif detail["type"] not in ("value_error", "missing"):
                message += f", not {reprlib.repr(detail['input'])}"
            messages.setdefault(location, f"{location}: {message}" if location else message)
        raise ValueError("\n".join(messages.values())) from None
