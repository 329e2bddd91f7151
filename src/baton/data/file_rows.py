"""Chooses the reader for one file. Every route to a text file ends here."""

import re
from collections.abc import Iterator
from pathlib import Path

from baton.data.allowance import Allowance
from baton.data.arrow_rows import read_parquet
from baton.data.arrow_sizes import PARQUET
from baton.data.columns import Columns
from baton.data.csv_rows import read_csv
from baton.data.json_rows import read_json
from baton.data.rows import Row
from baton.data.text import read_text
from baton.errors import DataError

_JSON_START = re.compile(r'(?:\s*//.*\n)*[\s\[]*\{\s*"')


def read_file(
    name: str,
    path: Path,
    columns: Columns,
    allowance: Allowance,
    encoding: str | None = None,
    field: str | None = None,
) -> Iterator[Row]:
    """`name` has the file's ending, which a downloaded or unpacked `path` may lack."""
    with path.open("rb") as file:
        is_parquet = file.read(4) == PARQUET
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if is_parquet or suffix == ".parquet":
        return read_parquet(path, allowance)
    if suffix == ".arrow":
        raise DataError(f"{name} is an Arrow file. Name the data set's folder in its place.")
    text = read_text(path, encoding, allowance)
    if not text or text.isspace():
        return iter(())
    is_json = suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text)
    most = allowance.left("rows") + 1  # enough to be refused
    rows = read_json(name, text, field, most) if is_json else read_csv(name, text, columns, most)
    allowance.take(name, rows=len(rows))
    return iter(rows)
