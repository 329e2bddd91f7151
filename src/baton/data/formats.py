"""Readers of data files: Parquet, JSON and CSV, as tools and people save them."""

import csv
import gzip
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

from baton.data import limits
from baton.data.columns import Columns, Row, check_names, make_row
from baton.data.limits import Allowance
from baton.data.stash import Stash
from baton.errors import DataError
from baton.support.text import decode_text

MAX_FILE_BYTES = 2 * 2**30
MAX_TITLE_LINES = 50
BATCH_ROWS = 1024

_JSON_START = re.compile(r'(?:\s*//.*\n)*[\s\[]*\{\s*"')
_GAP = re.compile(r"[\s,]*")
_WRAPPER = re.compile(r'\s*\{\s*"(?:data|rows|records|examples|items)"\s*:\s*(?=\[\s*\{)')
# Strings are matched too, so that nothing inside one is taken for a comment or a last comma.
_BY_HAND = re.compile(
    r'("[^"\\\n]*(?:\\.[^"\\\n]*)*"?)|^[ \t]*//.*|,(?=(?:\s*\n[ \t]*//.*$)*\s*[}\]])', re.MULTILINE
)

DELIMITERS = ",\t;|"
_NO_DELIMITER = "\0"  # decode_text refuses this character, so it splits nothing
_LINE = re.compile("^.*", re.MULTILINE)
_SEP_LINE = re.compile(r'"?sep=([^ "])"?[,;\t]*', re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_FIGURE = re.compile(r"[-\u2212($€£]*\d[\d.,\s]*[-)%€]?")
# 7,5 may be a pair, (3) an option and 1.250.000 a version, so none of them can be converted.
_REGIONAL = re.compile(
    r"-?[\d.]*\d,\d\d?|-?\d{1,3}((\.\d{3}){2,}|([\xa0\u202f]\d{3})+)(,\d+)?|\(\d+(\.\d+)?\)|\d[\d.]*-"
)

log = logging.getLogger(__name__)


def read_file(
    name: str,
    path: Path,
    columns: Columns,
    allowance: Allowance,
    encoding: str | None = None,
    field: str | None = None,
) -> Iterator[Row]:
    """The rows of a file. `name` has its ending, which a downloaded or unpacked `path` may lack."""
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if limits.first_bytes(path).startswith(limits.PARQUET) or suffix == ".parquet":
        return in_folder(_read_parquet(path, allowance), path.parent)
    if suffix == ".arrow":
        raise DataError(f"{name} is an Arrow file. Name the data set's folder in its place.")
    stash = Stash()
    text = decode_text(path, _read_bytes(path, allowance, stash), encoding)
    if not text or text.isspace():
        return iter(())
    is_json = suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text)
    most = allowance.left("rows") + 1  # enough to be refused
    rows = _read_json(name, text, field, most) if is_json else _read_csv(name, text, columns, most)
    allowance.take(name, rows=len(rows))
    whole = (make_row(row.origin, stash.restored(row.columns, bool(is_json))) for row in rows)
    return in_folder(whole if stash else rows, path.parent)


def in_folder(rows: Iterable[Row], folder: Path | None) -> Iterator[Row]:
    return (Row(row.origin, row.columns, folder) for row in rows)


def read_text(path: Path, encoding: str | None, allowance: Allowance) -> str:
    """The text of a file, which may be gzipped."""
    return decode_text(path, _read_bytes(path, allowance), encoding)


def _read_bytes(path: Path, allowance: Allowance, stash: Stash | None = None) -> bytearray:
    with path.open("rb") as file:
        start = file.peek(4)
        if start.startswith((limits.ZIP, b"\xd0\xcf\x11\xe0")):
            raise DataError(f"{path} is a workbook or a zip archive. Save it as CSV, or unpack it.")
        stream = gzip.GzipFile(fileobj=file) if start.startswith(limits.GZIP) else file
        data, size = bytearray(), path.stat().st_size
        try:
            if stream is not file:
                size = limits.measure_packed(str(path), path, allowance, MAX_FILE_BYTES)
            plain = iter(partial(stream.read, 2**24), b"")
            chunks = plain if stash is None else stash.chunks(stream.read)
            while max(size, len(data)) <= MAX_FILE_BYTES:
                if (chunk := next(chunks, None)) is None:
                    return data
                data += chunk
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    raise DataError(
        f"{path} holds more than {MAX_FILE_BYTES / 2**30:g} GiB of text, which is the limit for "
        "one file. Split it, or convert it to Parquet."
    )


def _read_parquet(path: Path, allowance: Allowance) -> Iterator[Row]:
    import pyarrow

    try:
        limits.measure_parquet(str(path), path, allowance)
        with limits.open_parquet(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            rows = min((limits.batch_rows(group, BATCH_ROWS) for group in groups), default=1)
            yield from arrow_rows(str(path), file.iter_batches(rows, use_threads=False))
        pyarrow.default_memory_pool().release_unused()  # a page may have held a thousand images
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(
            f"{path} cannot be read as Parquet ({error}). It may be cut off, or be a Git LFS "
            "pointer: download or write it again."
        ) from None


def arrow_rows(name: str, batches: Iterable[Any]) -> Iterator[Row]:
    """The rows of Arrow's record batches, from Parquet or from `datasets`."""
    number = 0
    for batch in batches:
        check_names(name, batch.schema.names)
        restorers = {field.name: _restorer(field.type) for field in batch.schema}
        try:
            rows = batch.to_pylist()
        except UnicodeDecodeError:  # go row by row, to name the one at fault
            rows = None
        for offset in range(batch.num_rows):
            number += 1
            origin = f"{name}, row {number}"
            try:
                row = rows[offset] if rows else batch.slice(offset, 1).to_pylist()[0]
                columns = {column: restorers[column](value) for column, value in row.items()}
            except (ValueError, RecursionError) as error:
                raise DataError(
                    f"{origin}: a value cannot be decoded ({error}). Correct or remove the row."
                ) from None
            yield make_row(origin, columns)


def _restorer(kind: Any) -> Callable[[Any], Any]:
    """Return a function that gives a value of this Arrow type the shape it was written from."""
    from pyarrow import types

    if types.is_struct(kind):
        # A struct has every key that any row uses, with None where this row had no such key.
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda value: (
            value and {key: fields[key](item) for key, item in value.items() if item is not None}
        )
    if types.is_map(kind):
        entry = _restorer(kind.item_type)
        return lambda pairs: None if pairs is None else {key: entry(item) for key, item in pairs}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        element = _restorer(kind.value_type)
        return lambda items: items and [element(item) for item in items]
    if getattr(kind, "extension_name", None) == "arrow.json":  # how mixed types are stored
        return lambda text: None if text is None else json.loads(text)
    return lambda value: value


def _read_json(name: str, text: str, field: str | None, most: int) -> list[Row]:
    """Up to `most` rows, under the key `field` if given. The content says if they are an array."""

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


class _RepeatedKey(Exception):
    """A JSON object has a key twice. The argument is all its keys."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise _RepeatedKey([name for name, _ in pairs])
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _decode(origin: str, text: str, position: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except RecursionError:
        raise limits.too_deep(origin) from None
    except _RepeatedKey as error:
        check_names(origin, error.args[0])
        raise
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except ValueError:
        cause = "a number has too many digits"
    raise DataError(f"{origin}: the row is not valid JSON ({cause}). Correct or remove it.")


class _Header(NamedTuple):
    """A line of CSV text, read as the header."""

    above: int  # the number of lines above it
    delimiter: str
    names: list[str]  # without the empty ones


def _read_csv(name: str, text: str, columns: Columns, most: int) -> list[Row]:
    """Up to `most` rows of CSV or TSV text. Values stay strings."""
    rows = list(islice(_csv_rows(name, text, columns), most))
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
    return bool(cells[1:] and _TOTAL.fullmatch(cells[0])) and all(map(_FIGURE.fullmatch, cells[1:]))


def _csv_rows(name: str, text: str, columns: Columns) -> Iterator[Row]:
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARS))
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
                raise limits.too_large(origin) from None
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
