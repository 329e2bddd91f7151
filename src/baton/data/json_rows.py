"""Rows from JSON text. The content, not the file's name, says whether it is lines or an array."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from baton.data.rows import Row, check_names, make_row, too_deep
from baton.errors import DataError

_GAP = re.compile(r"[\s,]*")
_WRAPPER = re.compile(r'\s*\{\s*"(?:data|rows|records|examples|items)"\s*:\s*(?=\[\s*\{)')
# Strings are matched too, so that nothing inside one is taken for a comment or a last comma.
_BY_HAND = re.compile(
    r'("[^"\\\n]*(?:\\.[^"\\\n]*)*"?)|^[ \t]*//.*|,(?=(?:\s*\n[ \t]*//.*$)*\s*[}\]])', re.MULTILINE
)


class _RepeatedKey(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise _RepeatedKey([name for name, _ in pairs])
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def read_json(name: str, text: str, field: str | None, most: int) -> list[Row]:
    """Read up to `most` rows, which are under the key `field` if one is given."""

    def rows(text: str) -> list[Row]:
        return list(islice(_under(name, text, field) if field else _objects(name, text), most))

    try:
        return rows(text)
    except DataError:  # only now, because strict JSON should not pay for the extra pass
        return rows(_BY_HAND.sub(r"\1", text))


def _under(name: str, text: str, field: str) -> Iterator[Row]:
    whole, end = _decode(name, text, _skip_gap(text, 0))
    rows = whole.get(field) if isinstance(whole, dict) and not text[end:].strip() else None
    if isinstance(rows, dict) and all(isinstance(column, list) for column in rows.values()):
        with suppress(ValueError):  # columns of unequal length
            rows = [
                dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)
            ]
    if not isinstance(rows, list):
        raise DataError(
            f"{name} is not one object with rows under {field!r}. Correct `field` in the data "
            "set's README."
        )
    for number, row in enumerate(rows, 1):
        yield make_row(f"{name}, row {number}", row)


def _objects(name: str, text: str) -> Iterator[Row]:
    """Read objects one after another, each alone or in an array, and keep their line numbers."""
    position = 0
    if (wrapper := _WRAPPER.match(text)) and _is_whole_file(text, wrapper.end()):
        position, text = wrapper.end(), text.rstrip()[:-1]
    in_array = False
    line, counted, number = 1, 0, 0
    while (position := _skip_gap(text, position)) < len(text):
        breaks = text.count("\n", counted, position)
        line, counted = line + breaks, position
        if text[position] == ("]" if in_array else "["):
            in_array = not in_array
            position += 1
            continue
        number += 1
        origin = f"{name}, line {line}"
        if not breaks and (in_array or number > 1):
            origin += f", row {number}"  # a whole array may be on one line
        value, position = _decode(origin, text, position)
        yield make_row(origin, value)
    if in_array:
        raise DataError(
            f"{name}, line {line}: the array has no closing ], so the file may be cut off. "
            "Copy it again, or add the bracket."
        )


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    assert gap
    return gap.end()


def _is_whole_file(text: str, position: int) -> bool:
    """Tell {"data": [...]} around all rows from a first row that has such a column."""
    try:
        _, end = json.JSONDecoder().raw_decode(text, position)
    except (ValueError, RecursionError):
        return False
    return text[end:].strip() == "}"


def _decode(origin: str, text: str, position: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except RecursionError:
        raise too_deep(origin) from None
    except _RepeatedKey as error:
        check_names(origin, error.args[0])
        raise
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except ValueError:
        cause = "a number has too many digits"
    raise DataError(f"{origin}: the row is not valid JSON ({cause}). Correct or remove it.")
