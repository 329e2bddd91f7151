"""Rows of a data set on the Hub or in a folder.

The `datasets` library infers types in CSV and JSON files, so that 007 becomes 7. For those it only
finds and fetches a split's files, and they are read as if they were named directly.
"""

import io
import json
import logging
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from baton.data.allowance import Allowance
from baton.data.arrow_rows import read_split
from baton.data.arrow_sizes import ARROW_FILE, ARROW_STREAM, PARQUET, measure_arrow, measure_parquet
from baton.data.columns import Columns
from baton.data.csv_rows import DELIMITERS
from baton.data.file_rows import read_file
from baton.data.packed import measure_packed
from baton.data.rows import Row, make_row
from baton.data.text import read_text
from baton.errors import DataError, suggestion
from baton.support.plugins import extra_command

_TEXT_BUILDERS = ("csv", "json")
# The options in a README that say where the values are. Those that convert values are left out.
_LAYOUT = (
    *("encoding", "field", "sep", "header", "names", "usecols", "index_col", "lineterminator"),
    *("skiprows", "skipfooter", "nrows", "comment", "on_bad_lines", "skipinitialspace"),
    *("quotechar", "quoting", "escapechar", "doublequote", "dialect"),
)

log = logging.getLogger(__name__)


class _TextSplit(NamedTuple):
    files: list[tuple[str, str]]  # the name for messages, and the path on this machine
    layout: dict[str, Any]


class _Spec(NamedTuple):
    key: str
    name: str
    config: str
    split: str
    allowance: Allowance

    @property
    def wanted(self) -> list[str]:
        default = ["validation", "test"] if self.key == "data.val" else ["train"]
        return [self.split] if self.split else default

    def choose(self, splits: Collection[str]) -> str:
        if found := next((each for each in self.wanted if each in splits), None):
            return found
        name, names = self.name, [str(split) for split in splits]
        raise DataError(
            f"{self.key}: {name} has no split {' or '.join(self.wanted)}, only {', '.join(names)}. "
            f"Name one as in {name}:split or {name}:config:split."
            + suggestion(self.wanted[0], names)
        )


def read_dataset(entry: str, columns: Columns, key: str, allowance: Allowance) -> Iterator[Row]:
    """Read `name`, `name:split` or `name:config:split`, where name is on the Hub or a folder."""
    name, *parts = entry.split(":", 2)
    config, split = ["", "", *parts][-2:]
    spec = _Spec(key, name, config, split, allowance)
    try:
        import datasets
    except ImportError:
        raise DataError(
            f"{key}: {name} is not a file. To read a folder's files, use a pattern such as "
            f"{name}/*.parquet. To read it as a Hub data set or a data set folder, run: "
            f"{extra_command('datasets')}"
        ) from None
    with _loading(spec):
        found = _open_folder(spec) if Path(name).expanduser().is_dir() else _open_hub(spec)
    if isinstance(found, _TextSplit):
        for label, path in found.files:
            yield from _read_text_file(label, Path(path), found.layout, columns, allowance)
    elif isinstance(found, datasets.Dataset):
        yield from read_split(name, found)
    else:
        split = spec.choose(found)
        yield from read_split(":".join(filter(None, (name, spec.config, split))), found[split])


@contextmanager
def _loading(spec: _Spec) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # the library's failures share no base class
        raise DataError(
            f"{spec.key}: {spec.name} is not a file, and loading it as a data set failed: {error}\n"
            "Check the name. The forms are owner/name, owner/name:split and "
            "owner/name:config:split."
        ) from error


def _open_folder(spec: _Spec) -> Any:
    import datasets

    # Absolute, because the library takes "csv" or "json" for the name of a builder.
    folder = Path(spec.name).expanduser().resolve()
    is_one_split = (folder / "state.json").exists() and (folder / "dataset_info.json").exists()
    if not (is_one_split or (folder / "dataset_dict.json").exists()):
        return _open(spec, datasets.load_dataset_builder(str(folder), spec.config or None))
    if spec.config or (spec.split and is_one_split):
        raise DataError(
            f"{spec.key}: {spec.name} was written by save_to_disk, and has no "
            f"{'configs' if spec.config else 'splits'}. Leave that part of the name out."
        )
    for path in sorted(folder.glob("*.arrow" if is_one_split else "*/*.arrow")):
        spec.allowance.credit(path)
        _measure(f"{spec.name.rstrip('/')}/{path.relative_to(folder)}", path, spec.allowance)
    return datasets.load_from_disk(str(folder))


def _open_hub(spec: _Spec) -> Any:
    import datasets

    # Offline, the library knows only the data sets that it has converted itself.
    label = quote(":".join((spec.name, spec.config, *spec.wanted)), safe="")
    cache = Path(datasets.config.HF_DATASETS_CACHE).expanduser()  # which users may share
    record = cache / f"baton-{os.geteuid()}" / f"{label}.json"
    try:
        builder = datasets.load_dataset_builder(spec.name, spec.config or None)
    except (ConnectionError, ValueError):  # ValueError: its cache has only other configs
        if not (fetched := _fetched_before(spec, record)):
            raise
        return fetched
    if builder.name == "cache":
        if fetched := _fetched_before(spec, record):
            return fetched
        if builder.info.builder_name in _TEXT_BUILDERS:
            log.warning(
                f"{spec.key}: the cached copy of {spec.name} has inferred types, so 007 may be 7. "
                "Run once with the Hub in reach, or name the data set's files."
            )
    if isinstance(found := _open(spec, builder), _TextSplit):
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        record.write_text(json.dumps(found))
    return found


def _fetched_before(spec: _Spec, record: Path) -> _TextSplit | None:
    with suppress(OSError, ValueError):
        if not record.exists():  # version 0.1 had one folder for all users
            record = record.parent.with_name("baton") / record.name
        found = _TextSplit(*json.loads(record.read_text()))
        if all(Path(path).exists() for _, path in found.files):
            log.warning(
                f"{spec.key}: cannot get {spec.name} from the Hub, so its last copy is read."
            )
            for _, path in found.files:
                spec.allowance.credit(Path(path))
            return found
    return None


def _open(spec: _Spec, builder: Any) -> Any:
    """Return the wanted split's files if they are text, or else all splits."""
    import datasets

    # Forced, because the library would keep what it unpacked from an archive that has changed.
    settings = datasets.DownloadConfig(force_extract=True, disable_tqdm=True)
    manager = datasets.DownloadManager(download_config=settings)
    config, files = builder.config, []

    def fetch(urls: list[str]) -> Iterator[tuple[str, str]]:
        for url, path in zip(urls, manager.download(urls), strict=True):
            spec.allowance.credit(Path(path))
            yield url.replace(builder.base_path, spec.name.rstrip("/"), 1), path

    if builder.name not in _TEXT_BUILDERS:
        for urls in (config.data_files or {}).values():  # the library converts every split
            for label, path in fetch(list(urls)):
                if _measure(label, Path(path), spec.allowance):
                    path = manager.extract(path)
                    for file in manager.iter_files(path):
                        _measure(label + file.removeprefix(path), Path(file), spec.allowance)
        builder.download_and_prepare()
        return builder.as_dataset()
    for label, path in fetch(list(config.data_files[spec.choose(config.data_files)])):
        if re.search(r"\.(zip|zstd?|bz2|xz|lz4)$", label):
            measure_packed(label, Path(path), spec.allowance)
            path = manager.extract(path)
        for file in manager.iter_files(path) if Path(path).is_dir() else [path]:
            files.append((label + file.removeprefix(path), file))
    plain = type(config)()
    layout = {option: getattr(config, option, None) for option in _LAYOUT}
    layout = {key: value for key, value in layout.items() if value != getattr(plain, key, None)}
    return _TextSplit(files, layout)


def _measure(name: str, path: Path, allowance: Allowance) -> bool:
    """For a file that the library will read, with no limit. Say whether it holds other files."""
    with path.open("rb") as file:
        start = file.read(len(ARROW_FILE))
    if start.startswith(PARQUET):
        measure_parquet(name, path, allowance)
    elif start.startswith((ARROW_FILE, ARROW_STREAM)) or name.endswith(".arrow"):
        measure_arrow(name, path, allowance)
    else:
        return measure_packed(name, path, allowance) > 0
    return False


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
    return (make_row(f"{name}, row {number}", row) for number, row in rows)
