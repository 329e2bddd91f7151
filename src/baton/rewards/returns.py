"""Read what a reward function returned. What is not a finite number is a failure."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

from baton.records import Score


def read_one(returned: Any) -> Score:
    is_dict = isinstance(returned, Mapping)
    value = as_number(returned.get("score") if is_dict else returned)
    if value is None:
        return _refuse(returned, 'a finite number, or a dict with one under "score"')
    others = {key: each for key, each in returned.items() if key != "score"} if is_dict else {}
    return Score(value, numbers_in(others), pred=_answer(others))


def read_batch(returned: Any, rows: int) -> list[Score]:
    """A None in the list means "not applicable", and gives a Score with no value and no error."""
    if hasattr(returned, "tolist"):
        returned = returned.tolist()
    if not isinstance(returned, list | tuple) or len(returned) != rows:
        return [_refuse(returned, f"a list of {rows} scores, one for each completion")] * rows
    return [Score(None) if each is None else read_one(each) for each in returned]


def numbers_in(values: Mapping[Any, Any]) -> dict[str, float]:
    numbers = {str(key): as_number(value) for key, value in values.items()}
    return {key: number for key, number in numbers.items() if number is not None}


def as_number(value: Any) -> float | None:
    try:
        if hasattr(value, "item"):  # numpy and torch, without importing either
            value = value.item()
        number = float(value) if hasattr(value, "__float__") else math.nan
    except (TypeError, ValueError, OverflowError, RuntimeError):  # such as an array of several
        return None
    return number if math.isfinite(number) else None


def _answer(returned: Mapping[Any, Any]) -> str | None:
    if "pred" not in returned:
        return None
    # "[INVALID]" is how verl's rewards say that they found none.
    text = "" if returned["pred"] is None else str(returned["pred"]).strip()
    return "" if text == "[INVALID]" else text


def _refuse(returned: Any, wanted: str) -> Score:
    return Score.failure(f"It returned {reprlib.repr(returned)}, but should return {wanted}.")
