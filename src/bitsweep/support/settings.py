"""What every package's settings are made of. An unknown key is an error."""

from collections.abc import Collection
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed, not true or false")  # noqa: TRY004 (pydantic's way)
    return value


Count = Annotated[int, BeforeValidator(not_boolean), Field(ge=1)]
Whole = Annotated[int, BeforeValidator(not_boolean), Field(ge=0)]
Seconds = Annotated[float, BeforeValidator(not_boolean), Field(ge=0, allow_inf_nan=False)]
_Item = TypeVar("_Item")
Several = Annotated[
    tuple[_Item, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    AfterValidator(lambda items: tuple(dict.fromkeys(items))),
]
"""A list without repeats, or one item alone."""
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Finite, Field(gt=0)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


def one_of(table: Collection[str]) -> AfterValidator:
    """For a key whose values are the rows of a table."""

    def require_row(name: str) -> str:
        if name not in table:
            raise ValueError(f"it must be one of {', '.join(table)}")
        return name

    return AfterValidator(require_row)
