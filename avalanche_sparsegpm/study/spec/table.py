"""The settings of a study's table."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from .field_types import CaseFolded, Number, StrictModel, split_comma_list

Column = Literal[
    "acc", "bwt", "forgetting", "aia", "la", "fwt", "ci", "p", "n", "published", "time", "stored", "macs", "latency"
]
DEFAULT_COLUMNS: tuple[Column, ...] = ("acc", "bwt", "n", "published", "time", "stored", "macs", "latency")


class Published(StrictModel):
    acc: Number
    bwt: Number | None = None


class Table(StrictModel):
    """The columns, highlighting and reference row of a table.

    Attributes:
        compare_to: The label of the reference row for the column `p`. Defaults to the row with the best ACC.
    """

    columns: Annotated[list[Annotated[Column, CaseFolded]], BeforeValidator(split_comma_list), Field(min_length=1)] = (
        Field(default_factory=lambda: list(DEFAULT_COLUMNS))
    )
    mark_best: bool = True
    compare_to: str | None = None
