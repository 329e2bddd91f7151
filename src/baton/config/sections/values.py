"""The types that keys share."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
)

from baton.config.data_values import FromPython


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def listed(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) or callable(value) else value


def unescaped(text: str) -> str:
    """A shell and YAML's single quotes pass an escape on as two characters. LaTeX's stay."""
    return re.sub(r"\\(n|[rt](?![a-z]))", lambda m: "\n\r\t"["nrt".index(m[1])], text)


Int = Annotated[int, BeforeValidator(_refuse_bool)]
Float = Annotated[float, BeforeValidator(_refuse_bool)]
Count = Annotated[Int, Field(ge=1)]
CountOrZero = Annotated[Int, Field(ge=0)]
Positive = Annotated[Float, Field(gt=0)]
PositiveOrZero = Annotated[Float, Field(ge=0)]
Fraction = Annotated[Float, Field(ge=0, le=1)]
Beta = Annotated[Float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Function = Text | Callable[..., Any]  # a built-in's name, `file.py:name`, or the thing itself
_Entry = Text | InstanceOf[FromPython]
DataSource = _Entry | list[_Entry] | list[dict[str, Any]]


class Section(BaseModel):
    """Base of the config and its sections: frozen, and with no unknown key."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )
