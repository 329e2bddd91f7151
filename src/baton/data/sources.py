"""Works out what `data.train` or `data.val` names, and reads its rows."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from baton.config import DataSource
from baton.data.allowance import Allowance
from baton.data.columns import Columns
from baton.data.dataset_rows import read_dataset
from baton.data.file_rows import read_file
from baton.data.rows import Row, make_row
from baton.errors import DataError, suggestion

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Any such ending, so that "train.jsnol" is a file too. Versions such as "v1.5" and ".v2" are not.
_FILE_ENDING = re.compile(r"\.(?!v\d)[a-z][a-z0-9]{0,7}$", re.IGNORECASE)


def read_rows(source: DataSource, columns: Columns, key: str) -> Iterator[Row]:
    allowance = Allowance()
    for number, entry in enumerate([source] if isinstance(source, str) else source, 1):
        if not isinstance(entry, str):
            yield make_row(f"{key}, row {number}", entry)
            continue
        with _reading(entry, key):
            files = _files(entry, key)
            if not files:
                yield from _not_empty(entry, read_dataset(entry, columns, key, allowance), key)
            for name, file in files.items():
                allowance.credit(file)
                yield from _not_empty(name, read_file(str(file), file, columns, allowance), key)


def check_exists(source: DataSource, key: str) -> None:
    """Raise as `read_rows` would for a file that is not there."""
    for entry in [source] if isinstance(source, str) else source:
        if isinstance(entry, str):
            with _reading(entry, key):
                _files(entry, key)


@contextmanager
def _reading(entry: str, key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"{key}: cannot read {entry} ({error}). Check the path and its permissions."
        ) from None


def _files(entry: str, key: str) -> dict[str, Path]:
    """By the names that errors give them. A data set has none."""
    path = Path(entry).expanduser()
    if path.exists() and not path.is_dir():
        return {entry: path}
    if _is_dataset(entry):
        return {}
    # Sorted, because a row's index must not depend on the file system's order.
    matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not (files := {str(match): match for match in matches if match.is_file()}):
        raise _no_such_file(entry, path, key)
    return files


def _is_dataset(entry: str) -> bool:
    name, colon, _ = entry.partition(":")
    path = Path(name).expanduser()
    if name and path.is_dir():
        return True
    if not _HUB_NAME.fullmatch(name):
        return False
    return bool(colon) or not (_FILE_ENDING.search(name) or path.parent.is_dir())


def _not_empty(name: str, rows: Iterator[Row], key: str) -> Iterator[Row]:
    if (first := next(rows, None)) is None:
        raise DataError(f"{key}: {name} has 0 rows. Add rows to it, or take it out of {key}.")
    yield first
    yield from rows


def _no_such_file(entry: str, path: Path, key: str) -> DataError:
    if "://" in entry:
        return DataError(f"{key}: {entry} is a URL. Download the file, and give its path.")
    nearby = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    return DataError(
        f"{key}: no such file: {entry} (looked in {path.parent.absolute()}). Check the path."
        + suggestion(path.name, nearby)
    )
