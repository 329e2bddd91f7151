"""Rows from columnar data: Parquet files and data sets of the `datasets` library."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from baton.data.allowance import Allowance
from baton.data.arrow_sizes import measure_parquet
from baton.data.rows import Row, check_names, make_row
from baton.errors import DataError

_BATCH_ROWS = 1024


def read_parquet(path: Path, allowance: Allowance) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        measure_parquet(str(path), path, allowance)
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from _rows(str(path), file.iter_batches(_BATCH_ROWS))
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(
            f"{path} cannot be read as Parquet ({error}). It may be cut off, or be a Git LFS "
            "pointer: download or write it again."
        ) from None


def read_split(name: str, split: Any) -> Iterator[Row]:
    return _rows(name, split.with_format("arrow").iter(_BATCH_ROWS))


def _rows(name: str, batches: Iterable[Any]) -> Iterator[Row]:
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
