"""Data sources: the files, Hub data sets and data set folders that `data.train` may name."""

import glob
import io
import json
import logging
import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice, starmap
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from baton.config import DataSource
from baton.config.data_values import Entry, FromPython, entries_of, is_code, is_stream
from baton.data.columns import Columns, Row, make_row
from baton.data.formats import BATCH_ROWS, DELIMITERS, arrow_rows, in_folder, read_file, read_text
from baton.data.limits import Allowance, measure_file, measure_packed
from baton.data.order import drawn_rows
from baton.data.streams import fixed_rows
from baton.errors import ConfigError, DataError, suggestion
from baton.support.callables import check_file, split_name
from baton.support.files import private_folder
from baton.support.plugins import extra_command

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Any such ending, so that "train.jsnol" is a file too. Versions such as "v1.5" and ".v2" are not.
_FILE_ENDING = re.compile(r"\.(?!v\d)[a-z][a-z0-9]{0,7}$", re.IGNORECASE)

_BATCH_BYTES = 2**22
_TEXT_BUILDERS = ("csv", "json")
# The options in a README that say where the values are. Those that convert values are left out.
_LAYOUT = (
    *("encoding", "field", "sep", "header", "names", "usecols", "index_col", "lineterminator"),
    *("skiprows", "skipfooter", "nrows", "comment", "on_bad_lines", "skipinitialspace"),
    *("quotechar", "quoting", "escapechar", "doublequote", "dialect"),
)

T = TypeVar("T")
log = logging.getLogger(__name__)


def read_rows(
    source: DataSource, columns: Columns, key: str, most: int | None = None
) -> Iterator[tuple[int, Row]]:
    """The rows of all that `source`, the value of the setting `key`, names, with their entries.

    With `most`, each entry gives its first rows in turn, so that none is left out whole.
    """
    allowance, entries = Allowance(), entries_of(source)

    def rows(place: int, entry: Entry) -> Iterator[tuple[int, Row]]:
        label = label_of(entries, place, key)
        return ((place, row) for row in _entry_rows(entry, columns, key, label, allowance, most))

    each = list(starmap(rows, enumerate(entries)))
    if most is None or len(each) == 1:
        return islice(chain(*each), most)
    return iter(sorted(islice(_in_turn(each), most), key=itemgetter(0)))


def read_subset(
    source: DataSource, columns: Columns, key: str, most: int, seed: int | None
) -> Iterator[tuple[int, Row]]:
    """`most` rows of all entries as one set: the first, or with a seed a random choice."""
    if any(map(is_stream, entries_of(source))):
        raise ConfigError(f"data.subset needs files or rows, but {key} has a stream. Remove it.")
    if seed is None:
        return islice(read_rows(source, columns, key), most)
    total = sum(1 for _ in read_rows(source, columns, key))  # all may not fit in memory
    kept = set(drawn_rows(total, min(most, total), seed))
    return (row for place, row in enumerate(read_rows(source, columns, key)) if place in kept)


def _in_turn(iterators: list[Iterator[T]]) -> Iterator[T]:
    waiting = deque(iterators)
    while waiting:
        for item in islice(iterator := waiting.popleft(), 1):
            yield item
            waiting.append(iterator)


def _entry_rows(
    entry: Entry, columns: Columns, key: str, label: str, allowance: Allowance, most: int | None
) -> Iterator[Row]:
    if isinstance(entry, str) and not is_code(entry):
        with _reading(entry, key):
            files = _files(entry, key)
            if not files:
                yield from _not_empty(entry, _Dataset(entry, key, allowance).rows(columns), key)
            for name, file in files.items():
                allowance.credit(file)
                yield from _not_empty(name, read_file(str(file), file, columns, allowance), key)
        return
    if isinstance(entry, list):
        given: Iterable[Any] = entry
    else:
        given = fixed_rows(entry, key, label, most)
    rows = (make_row(f"{label}, row {number}", row) for number, row in enumerate(given, 1))
    yield from _not_empty(label, rows, key)


def label_of(entries: list[Entry], place: int, key: str) -> str:
    """What messages call an entry that is no file."""
    if isinstance(entry := _as_given(entries[place]), str):
        return entry
    return key if len(entries) == 1 else f"{key}, set {place + 1}"


def _as_given(entry: Entry) -> Entry:
    return (isinstance(entry, FromPython) and entry.read_from) or entry


def set_names(source: DataSource) -> list[str]:
    """A short name for each entry, which no other has."""
    entries = entries_of(source)

    def parts(place: int, entry: Entry) -> list[str]:
        if not isinstance(entry := _as_given(entry), str):
            name = getattr(getattr(entry, "value", None), "__name__", "")
            return [name if name.isidentifier() else f"set{place + 1}"]
        if is_code(entry):
            return [Path(split_name(entry)[0]).stem, split_name(entry)[1]]
        path = entry.partition(":")[0] if _is_dataset(entry) else entry
        found = Path(re.sub(r"(\.[a-z]+)?(\.gz)?$", "", path, count=1)).parts
        return [part for part in found if part != "/" and not glob.has_magic(part)] or ["set"]

    every = list(starmap(parts, enumerate(entries)))
    for depth in (1, 2):  # math/train.jsonl and code/train.jsonl differ in their folders
        names = [each[-min(depth, len(each))] for each in every]
        if len(set(names)) == len(names):
            return names
    return [f"{each[-1]}{place + 1}" for place, each in enumerate(every)]


def check_exists(source: DataSource, key: str) -> None:
    """Raise as `read_rows` would for a file that is not there."""
    for entry in entries_of(source):
        if isinstance(entry, str) and is_code(entry):
            check_file(entry, key)
        elif isinstance(entry, str):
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
    """An entry's files, by the names that errors give them. A data set has none."""
    path = Path(entry).expanduser()
    if path.exists() and not path.is_dir():
        return {entry: path}
    if _is_dataset(entry):
        return {}
    # Sorted, because a row's index must not depend on the file system's order.
    matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if files := {str(match): match for match in matches if match.is_file()}:
        return files
    if "://" in entry:
        raise DataError(f"{key}: {entry} is a URL. Download the file, and give its path.")
    nearby = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    raise DataError(
        f"{key}: no such file: {entry} (looked in {path.parent.absolute()}). Check the path."
        + suggestion(path.name, nearby)
    )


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


class _TextSplit(NamedTuple):
    """A split that is stored as CSV or JSON, with the options in its README."""

    files: list[tuple[str, str]]  # the name for messages, and the path on this machine
    layout: dict[str, Any]


class _Dataset:
    """`name`, `name:split` or `name:config:split`, where name is on the Hub or a folder.

    The `datasets` library infers types in CSV and JSON files, so that 007 becomes 7. For those it
    only finds and fetches a split's files, and they are read as if they were named directly.
    """

    def __init__(self, entry: str, key: str, allowance: Allowance) -> None:
        self.key, self.allowance = key, allowance
        self.name, *parts = entry.split(":", 2)
        self.config, self.split = ["", "", *parts][-2:]
        default = ["validation", "test"] if key == "data.val" else ["train"]
        self.wanted = [self.split] if self.split else default

    def rows(self, columns: Columns) -> Iterator[Row]:
        key, name = self.key, self.name
        try:
            import datasets
        except ImportError:
            raise DataError(
                f"{key}: {name} is not a file. To read a folder's files, use a pattern such as "
                f"{name}/*.parquet. To read it as a Hub data set or a data set folder, run: "
                f"{extra_command('datasets')}"
            ) from None
        try:
            found = self._open_folder() if Path(name).expanduser().is_dir() else self._open_hub()
        except DataError:
            raise
        except Exception as error:  # the library's failures share no base class
            raise DataError(
                f"{key}: {name} is not a file, and loading it as a data set failed: {error}\n"
                "Check the name. The forms are owner/name, owner/name:split and "
                "owner/name:config:split."
            ) from error
        if isinstance(found, _TextSplit):
            for label, path in found.files:
                yield from _read_text_file(label, Path(path), found.layout, columns, self.allowance)
            return
        if not isinstance(found, datasets.Dataset):
            split = self._choose(found)
            name, found = ":".join(filter(None, (name, self.config, split))), found[split]
        folder = Path(self.name).expanduser()
        yield from in_folder(arrow_rows(name, _batches(found)), folder if folder.is_dir() else None)

    def _choose(self, splits: Collection[str]) -> str:
        if found := next((each for each in self.wanted if each in splits), None):
            return found
        name, names = self.name, [str(split) for split in splits]
        raise DataError(
            f"{self.key}: {name} has no split {' or '.join(self.wanted)}, only {', '.join(names)}. "
            f"Name one as in {name}:split or {name}:config:split."
            + suggestion(self.wanted[0], names)
        )

    def _open_folder(self) -> Any:
        import datasets

        # Absolute, because the library takes "csv" or "json" for the name of a builder.
        folder = Path(self.name).expanduser().resolve()
        is_one_split = (folder / "state.json").exists() and (folder / "dataset_info.json").exists()
        if not (is_one_split or (folder / "dataset_dict.json").exists()):
            return self._open(datasets.load_dataset_builder(str(folder), self.config or None))
        if self.config or (self.split and is_one_split):
            raise DataError(
                f"{self.key}: {self.name} was written by save_to_disk, and has no "
                f"{'configs' if self.config else 'splits'}. Leave that part of the name out."
            )
        for path in sorted(folder.glob("*.arrow" if is_one_split else "*/*.arrow")):
            self.allowance.credit(path)
            label = f"{self.name.rstrip('/')}/{path.relative_to(folder)}"
            measure_file(label, path, self.allowance)
        return datasets.load_from_disk(str(folder))

    def _open_hub(self) -> Any:
        import datasets

        # Offline, the library knows only the data sets that it has converted itself.
        label = quote(":".join((self.name, self.config, *self.wanted)), safe="")
        cache = Path(datasets.config.HF_DATASETS_CACHE).expanduser()  # which users may share
        record = cache / f"baton-{os.geteuid()}" / f"{label}.json"
        try:
            builder = datasets.load_dataset_builder(self.name, self.config or None)
        except (ConnectionError, ValueError):  # ValueError: its cache has only other configs
            if not (fetched := self._fetched_before(record)):
                raise
            return fetched
        if builder.name == "cache":
            if fetched := self._fetched_before(record):
                return fetched
            if builder.info.builder_name in _TEXT_BUILDERS:
                log.warning(
                    f"{self.key}: the cached copy of {self.name} has inferred types, so 007 may be "
                    "7. Run once with the Hub in reach, or name the data set's files."
                )
        if isinstance(found := self._open(builder), _TextSplit):
            private_folder(record.parent)
            record.write_text(json.dumps(found))
        return found

    def _fetched_before(self, record: Path) -> _TextSplit | None:
        with suppress(OSError, ValueError):
            if not record.exists():  # version 0.1 had one folder for all users
                record = record.parent.with_name("baton") / record.name
            found = _TextSplit(*json.loads(record.read_text()))
            if all(Path(path).exists() for _, path in found.files):
                log.warning(
                    f"{self.key}: cannot get {self.name} from the Hub, so its last copy is read."
                )
                for _, path in found.files:
                    self.allowance.credit(Path(path))
                return found
        return None

    def _open(self, builder: Any) -> Any:
        """Return the wanted split's files if they are text, or else all splits."""
        import datasets

        # Forced, because the library would keep what it unpacked from an archive that has changed.
        settings = datasets.DownloadConfig(force_extract=True, disable_tqdm=True)
        manager = datasets.DownloadManager(download_config=settings)
        config, allowance, files = builder.config, self.allowance, []

        def fetch(urls: list[str]) -> Iterator[tuple[str, str]]:
            for url, path in zip(urls, manager.download(urls), strict=True):
                allowance.credit(Path(path))
                yield url.replace(builder.base_path, self.name.rstrip("/"), 1), path

        if builder.name not in _TEXT_BUILDERS:
            for urls in (config.data_files or {}).values():  # the library converts every split
                for label, path in fetch(list(urls)):
                    if measure_file(label, Path(path), allowance):
                        path = manager.extract(path)
                        for file in manager.iter_files(path):
                            measure_file(label + file.removeprefix(path), Path(file), allowance)
            builder.download_and_prepare()
            return builder.as_dataset()
        for label, path in fetch(list(config.data_files[self._choose(config.data_files)])):
            if re.search(r"\.(zip|zstd?|bz2|xz|lz4)$", label):
                measure_packed(label, Path(path), allowance)
                path = manager.extract(path)
            for file in manager.iter_files(path) if Path(path).is_dir() else [path]:
                files.append((label + file.removeprefix(path), file))
        plain = type(config)()
        layout = {option: getattr(config, option, None) for option in _LAYOUT}
        layout = {key: value for key, value in layout.items() if value != getattr(plain, key, None)}
        return _TextSplit(files, layout)


def _batches(dataset: Any) -> Iterator[Any]:
    """Read from its files, since every page of the library's own mapping would stay resident."""
    import pyarrow

    if not dataset.cache_files:
        yield from dataset.with_format("arrow").iter(BATCH_ROWS)
    for each in dataset.cache_files:
        with pyarrow.OSFile(each["filename"]) as file:
            for batch in pyarrow.ipc.open_stream(file):
                rows = max(min(_BATCH_BYTES * len(batch) // max(batch.nbytes, 1), BATCH_ROWS), 1)
                yield from (batch.slice(first, rows) for first in range(0, len(batch), rows))
    pyarrow.default_memory_pool().release_unused()


def _read_text_file(
    name: str, path: Path, layout: dict[str, Any], columns: Columns, allowance: Allowance
) -> Iterator[Row]:
    options = dict(layout)
    encoding, field = options.pop("encoding", None), options.pop("field", None)
    try:
        if options in ({}, *({"sep": delimiter} for delimiter in DELIMITERS)):
            return read_file(name, path, columns, allowance, encoding, field)
        import pandas  # the options are its own, and `datasets` brings it

        text = io.StringIO(read_text(path, encoding, allowance))
        table = pandas.read_csv(text, dtype=str, na_filter=False, **options)
    except (ValueError, LookupError, TypeError) as error:
        raise DataError(
            f"{name} cannot be read with the options {layout} ({error}). Correct them in the data "
            "set's README."
        ) from None
    allowance.take(name, rows=len(table))
    rows = enumerate(table.to_dict("records"), 1)
    return in_folder((make_row(f"{name}, row {n}", row) for n, row in rows), path.parent)
