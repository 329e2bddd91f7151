"""A row as any reader gives it, and the limits that hold for all rows."""

import logging
from collections import Counter
from typing import Any, NamedTuple

from baton.errors import DataError

MAX_ROW_CHARS = 16_000_000
MAX_DEPTH = 64

log = logging.getLogger(__name__)


class Row(NamedTuple):
    origin: str  # such as "train.csv, line 7"
    columns: dict[str, Any]


class Notes:
    """Gathers what is worth a warning, so that 100,000 like rows give one line."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._last: dict[str, str] = {}

    def add(self, origin: str, note: str) -> None:
        if self._last.get(note) != origin:  # several turns of one row count once
            self._counts[note] += 1
        self._last[note] = origin
        self._first.setdefault(note, origin)

    def warn(self, key: str, total: int) -> None:
        for note, count in self._counts.items():
            log.warning(f"{key}: in {count} of {total} rows (first: {self._first[note]}), {note}")


def report_lengths(
    key: str, noun: str, kept: int, too_long: list[tuple[int, str]], limit: int | None, fix: str
) -> None:
    """Warn of the rows that were dropped, given as length and origin. None left is an error."""
    total, longer = kept + len(too_long), f"longer than {limit} tokens after templating"
    if not total:
        raise DataError(f"{key} has 0 rows. Give it at least one.")
    if not kept:
        raise DataError(
            f"{key}: all {total} {noun} are {longer}, and the shortest has {min(too_long)[0]}. "
            f"{fix}"
        )
    if too_long:
        log.warning(
            f"{key}: dropped {len(too_long)} of {total} {noun} that are {longer} (first: "
            f"{too_long[0][1]}; the longest has {max(too_long)[0]}). {fix}"
        )


def make_row(origin: str, columns: Any) -> Row:
    """Check one row against the limits, and trim its column names."""
    if not isinstance(columns, dict):
        raise DataError(
            f"{origin}: a row must have named columns, but this is a {type(columns).__name__}. "
            'Write each row like {"prompt": "...", "answer": "..."}.'
        )
    check_limits(origin, columns)
    trimmed = {str(name).strip(): value for name, value in columns.items()}
    if len(trimmed) < len(columns):
        check_names(origin, [str(name).strip() for name in columns])
    return Row(origin, trimmed)


def check_names(origin: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"{origin}: the column {name!r} appears {count} times. Keep one.")


def check_limits(origin: str, value: Any) -> None:
    """Refuse a value that is too large, too deep, or holds text that no tokenizer accepts."""
    size, level = 0, [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
                if not item.isascii():
                    _check_unicode(origin, item)
            elif isinstance(item, dict):
                size += len(item)
                below += item
                below += item.values()
            elif isinstance(item, list | tuple):
                size += len(item)
                below += item
            elif isinstance(item, bytes):
                size += len(item)
            if size > MAX_ROW_CHARS:
                raise too_large(origin)
        if not below:
            return
        level = below
    raise too_deep(origin)


def too_large(origin: str) -> DataError:
    return DataError(
        f"{origin}: the row has more than {MAX_ROW_CHARS:,} characters, which is the limit. "
        "Remove the row, or move its bulk to a file that the reward function reads."
    )


def too_deep(origin: str) -> DataError:
    return DataError(
        f"{origin}: the row is nested more than {MAX_DEPTH} levels deep, which is the limit. "
        "Flatten or remove it."
    )


def _check_unicode(origin: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"{origin}: the text holds a lone surrogate, {text[error.start]!a}, which is half of "
            "a character such as an emoji. Restore the character or delete this half."
        ) from None
