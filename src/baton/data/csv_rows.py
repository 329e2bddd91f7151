"""Rows from CSV or TSV text as spreadsheets and people save it. Values stay strings."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import chain, islice
from statistics import mode
from typing import NamedTuple

from baton.data.columns import Columns
from baton.data.rows import MAX_ROW_CHARS, Row, check_names, make_row, too_large
from baton.errors import DataError

MAX_TITLE_LINES = 50

DELIMITERS = ",\t;|"
_NO_DELIMITER = "\0"  # read_text refuses this character, so it splits nothing
_LINE = re.compile("^.*", re.MULTILINE)
_SEP_LINE = re.compile(r'"?sep=([^ "])"?[,;\t]*', re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_FIGURE = re.compile(r"[-\u2212($€£]*\d[\d.,\s]*[-)%€]?")
# 7,5 may be a pair, (3) an option and 1.250.000 a version, so none of them can be converted.
_REGIONAL = re.compile(
    r"-?[\d.]*\d,\d\d?|-?\d{1,3}((\.\d{3}){2,}|([\xa0\u202f]\d{3})+)(,\d+)?|\(\d+(\.\d+)?\)|\d[\d.]*-"
)

log = logging.getLogger(__name__)


class _Header(NamedTuple):
    above: int  # the number of lines above it
    delimiter: str
    names: list[str]  # without the empty ones


def read_csv(name: str, text: str, columns: Columns, most: int) -> list[Row]:
    """Read up to `most` rows."""
    rows = list(islice(_rows(name, text, columns), most))
    if 1 < len(rows) < most and _is_total(rows[-1]):
        log.warning(f"{rows.pop().origin} is a row of totals, and is skipped.")
    answers = [column for column in rows[0].columns if columns.has_answer([column])] if rows else []
    cells = ((row.origin, row.columns[column].strip()) for row in rows for column in answers)
    if regional := [(origin, cell) for origin, cell in cells if _REGIONAL.fullmatch(cell)]:
        log.warning(
            f"{regional[0][0]}: the answer {regional[0][1]!r} may be a number in a regional or "
            f"accounting format ({len(regional)} in this file). Rewards get it as typed, so if it "
            "is one, write it like -1234.5."
        )
    return rows


def _is_total(row: Row) -> bool:
    cells = [cell.strip() for cell in row.columns.values() if cell.strip()]
    return (
        len(cells) > 1
        and bool(_TOTAL.fullmatch(cells[0]))
        and all(map(_FIGURE.fullmatch, cells[1:]))
    )


def _rows(name: str, text: str, columns: Columns) -> Iterator[Row]:
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = (line[0] for line in _LINE.finditer(text))  # one at a time, as there may be too many
    top = list(islice(lines, MAX_TITLE_LINES + 1))
    header = _find_header(name, top, columns)
    records = _records(name, top[header.above], chain(top[header.above + 1 :], lines), header)
    origin, names = next(records)
    names = [cell.strip() for cell in names]
    check_names(origin, [cell for cell in names if cell])
    fitting, padded = False, None
    for origin, cells in records:
        trimmed = [cell.strip() for cell in cells]
        if trimmed == names:
            log.warning(f"{origin} repeats the header, and is skipped.")
        elif any(trimmed):
            yield make_row(origin, _by_name(origin, names, cells))
            # Spare empty cells are a writer's habit if every row has them. Otherwise a
            # delimiter has split a cell, in a row whose last value is empty.
            if len(cells) > len(names):
                padded = padded or _wrong_width(origin, len(cells), len(names))
            else:
                fitting = True
            if fitting and padded:
                raise padded


def _find_header(name: str, lines: list[str], columns: Columns) -> _Header:
    """Find the line that names the prompt column, and with it the delimiter."""
    delimiters = DELIMITERS
    if declared := _SEP_LINE.fullmatch(lines[0]):
        delimiters, lines = declared[1], ["", *lines[1:]]

    def merit(reading: _Header) -> tuple[bool, bool, int]:
        names = reading.names
        return columns.has_prompt(names), columns.has_answer(names), len(names)

    readings = [
        max((_split(above, line, delimiter) for delimiter in delimiters), key=merit)
        for above, line in enumerate(lines)
    ]
    readings = [reading for reading in readings if reading.names]
    if not readings:
        raise DataError(f"{name} has no header. Begin it with a line such as question,answer.")
    found = [reading for reading in readings if _may_be_header(reading, readings, columns)]
    if not found:
        usual_width = mode(len(reading.names) for reading in readings)
        likely = next(reading for reading in readings if len(reading.names) == usual_width)
        raise columns.no_prompt(f"{name}, line {likely.above + 1}", likely.names)
    # A title such as "Problem" gives way to a wider line that also names the answer column.
    wider = (r for r in found if len(r.names) > len(found[0].names) and columns.has_answer(r.names))
    header = next(wider, found[0])
    if header is not readings[0]:
        log.warning(f"{name}: the header is on line {header.above + 1}; lines above are skipped.")
    if header.delimiter not in lines[header.above]:
        return header._replace(delimiter=_NO_DELIMITER)  # one column, so commas are text
    return header


def _split(above: int, line: str, delimiter: str) -> _Header:
    # A header is short, and a huge line must not be parsed once for each delimiter.
    cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
    return _Header(above, delimiter, [cell.strip() for cell in cells if cell.strip()])


def _may_be_header(reading: _Header, readings: list[_Header], columns: Columns) -> bool:
    if not columns.has_prompt(reading.names):
        return False
    # A data row may hold the word "question" too. It has a row as wide as itself just above.
    return columns.has_answer(reading.names) or not any(
        other.above == reading.above - 1
        and other.delimiter == reading.delimiter
        and len(other.names) == len(reading.names) > 1
        for other in readings
    )


def _records(
    name: str, first: str, others: Iterator[str], header: _Header
) -> Iterator[tuple[str, list[str]]]:
    """Yield the header and each record after it, with the line on which it starts."""
    reader = csv.reader(
        (line + "\n" for line in chain([first], others)),
        delimiter=header.delimiter,
        # After a header like "question, answer", such a space is layout and not part of a value.
        skipinitialspace=header.delimiter + " " in first.rstrip(),
        strict=True,
    )
    while True:
        origin = f"{name}, line {header.above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(origin) from None
            raise DataError(
                f"{origin}: a cell opens a quote that does not close at the cell's end. Put the "
                'whole cell in quotes, and write each quote inside it twice ("").'
            ) from None
        if cells is None:
            return
        yield origin, cells


def _by_name(origin: str, names: list[str], cells: list[str]) -> dict[str, str]:
    named = [place for place, name in enumerate(names) if name]
    # Unnamed columns at the left are a margin or a data frame's index. Further on, a value
    # without a name shows that a delimiter has split a cell.
    stray = any(
        cell.strip() and (place >= len(names) or not names[place])
        for place, cell in enumerate(cells[named[0] :], named[0])
    )
    if stray or len(cells) <= named[-1]:
        raise _wrong_width(origin, len(cells), named[0] + len(named))
    return {names[place]: cells[place] for place in named}


def _wrong_width(origin: str, cells: int, columns: int) -> DataError:
    return DataError(
        f"{origin}: the row has {cells} cell(s), but the header has {columns}. Give each column "
        "a name and each row a cell for it, and put quotes around a cell that holds the "
        "delimiter or a line break."
    )
