"""Check the images in a stream of rows, and leave references in their place."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from baton.config import DataConfig, DataSource
from baton.data.columns import REPLY_KEYS, Columns, Row, fold, is_blank, lookup, unknown_key
from baton.data.content import IMAGE_KEYS, given_images, is_messages_text, parse
from baton.data.sources import read_rows, read_subset
from baton.errors import DataError
from baton.images import ImageRef, read_image
from baton.images.files import ImageError
from baton.images.parts import kinds_of
from baton.images.reading import source_of
from baton.images.spool import Spool

_THREADS = min(os.cpu_count() or 1, 8)
_FETCHING_THREADS = 16
_ANSWER_KEYS = (*REPLY_KEYS, "rejected", "chosen_response", "rejected_response")
_IMAGE_IN_TEXT = re.compile(r"""["'](images?|image_url|input_image)["']""")


class RowImages:
    """Reads the images of one source. `key` is its setting, or else names a session's rows."""

    def __init__(self, config: DataConfig, columns: Columns, key: str) -> None:
        self._config, self._columns, self._key = config, columns, key
        self._spool = Spool() if key.startswith("data.") else None  # a session's are soon freed
        self.entries: list[int] = []  # for each row that is read, its place in the setting's list
        self._own_key = fold(config.image_key or "")
        self._folder = Path(config.image_folder).expanduser() if config.image_folder else None
        asked = columns.in_template or (*columns.prompt_keys, *columns.answer_keys)
        self._chat_keys = {name.partition(".")[0] for name in (*asked, *_ANSWER_KEYS)}
        self._layouts: dict[tuple[str, ...], tuple[list[str], list[str]]] = {}
        self._known: dict[Any, ImageRef] = {}  # by path or address, and by digest
        self._firsts: dict[tuple[str, str], dict[bool, str]] = {}  # rows with an image, and not

    def read(self, source: DataSource) -> Iterator[Row]:
        config, columns, key = self._config, self._columns, self._key
        most = {"data.train": config.max_train_rows, "data.val": config.max_val_rows}.get(key)
        if most and config.subset:
            seed = (config.subset_seed or 0) if config.subset == "random" else None
            found = read_subset(source, columns, key, most, seed)
        else:
            found = read_rows(source, columns, key, most)

        def rows() -> Iterator[Row]:
            for entry, row in found:
                self.entries.append(entry)
                yield row

        return self.checked(rows())

    def checked(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in self._in_threads(rows):
            self._check_alike(row)
            yield row

    def _in_threads(self, rows: Iterable[Row]) -> Iterator[Row]:
        """In their order. Only a few rows at a time hold bytes."""
        threads = _FETCHING_THREADS if self._config.fetch_images else _THREADS
        waiting: deque[Future[Row] | Row] = deque()
        pool, row = ThreadPoolExecutor(threads, "baton-images"), None
        try:
            for row in rows:
                folder = self._folder or row.folder
                read = partial(self._image, row.origin, folder)
                row = Row(row.origin, row.columns, folder, read_image=read)
                waiting.append(pool.submit(self._row, row) if self._may_have(row) else row)
                while waiting and (len(waiting) > 2 * threads or isinstance(waiting[0], Row)):
                    yield _result(waiting.popleft())
            yield from map(_result, waiting)
        finally:
            pool.shutdown(cancel_futures=True)
        self._check_key(row)

    def _check_alike(self, row: Row) -> None:
        """A column of a file holds either images, or other text such as containers' names."""
        for name in self._names(row)[0]:
            value, is_image = row.columns[name], bool(row.images) and name == row.image_column
            if is_image or (isinstance(value, str) and given_images(row, name, value) is None):
                seen = self._firsts.setdefault((row.origin.partition(", ")[0], name), {})
                seen.setdefault(is_image, row.origin)
                if len(seen) == 2:
                    raise DataError(
                        f"{seen[False]}: {name} names no image, although it does at {seen[True]}. "
                        "Correct the cell, or empty it."
                    )

    def _check_key(self, last: Row | None) -> None:
        """Rows for validation may be of text alone."""
        is_main = self._key == ("data.train" if self._config.train else "data.val")
        is_absent = not any(names for names, _ in self._layouts.values())
        if last and self._own_key and is_main and is_absent:
            raise unknown_key(last.origin, "data.image_key", self._own_key, list(last.columns))

    def _names(self, row: Row) -> tuple[list[str], list[str]]:
        """The row's columns that are for images, and those that may have messages."""
        if (names := tuple(row.columns)) not in self._layouts:
            keys = (self._own_key,) if self._own_key else IMAGE_KEYS
            self._layouts[names] = (
                [name for name in names if fold(name) in keys],
                [name for name in names if fold(name) in self._chat_keys],
            )
        return self._layouts[names]

    def _may_have(self, row: Row) -> bool:
        own, chats = self._names(row)
        return bool(own) or any(_may_hold(row.columns[name]) for name in chats)

    def _row(self, row: Row) -> Row:
        own, chats = self._names(row)
        columns, images, holder = dict(row.columns), list[ImageRef](), ""
        for name in own:
            value = lookup(row, fold(name))  # which refuses two that differ in case alone
            given = given_images(row, name, value, bool(self._own_key))
            if given is None:
                continue
            found = list(map(row.read_image, given))
            if images and found and found != images:
                raise DataError(
                    f"{row.origin}: {holder} and {name} have different images. Set "
                    "data.image_key to the one that the model should see."
                )
            if found:
                is_one = len(found) == 1 and given[0] is value
                columns[name] = found[0] if is_one else found
            if found or not images:
                images, holder = found, name
        row = row._replace(columns=columns, images=tuple(images), image_column=holder)
        pictured = []
        for name in (name for name in chats if name not in own and _may_hold(columns[name])):
            # Only a column that is used is at fault, and that is read again.
            with suppress(DataError, ImageError):
                found = []
                value = self._in_messages(row, name, columns[name], found)
                if found:
                    columns[name] = value
                    pictured.append(name)
        return row._replace(pictured=tuple(pictured))

    def _in_messages(self, row: Row, name: str, value: Any, found: list[ImageRef]) -> Any:
        """A copy with references in the same layout. They are added to `found`."""
        if isinstance(value, str):
            value = parse(row.origin, name, value) if _may_hold(value) else value
        if isinstance(value, list | tuple):
            return [self._in_messages(row, name, each, found) for each in value]
        if not isinstance(value, dict):
            return value
        if not value.keys() & {"role", "from"}:
            return {key: self._in_messages(row, name, each, found) for key, each in value.items()}
        message = dict(value)
        for key, held in value.items():
            if key in ("content", "value") and isinstance(held, list):
                message[key] = [self._in_part(row, part, found) for part in held]
            elif key in IMAGE_KEYS and (given := given_images(row, key, held)):
                message[key] = list(map(row.read_image, given))
                found += message[key]
        return message

    def _in_part(self, row: Row, part: Any, found: list[ImageRef]) -> Any:
        if kinds_of(part) != {"image"} or (given := source_of(part)) is None:
            return part
        found.append(row.read_image(given))
        return {"type": "image", "image": found[-1]}

    def _image(self, origin: str, folder: Path | None, given: Any) -> ImageRef:
        """Rows that name one file share its check, and equal bytes are kept once."""
        name = (folder, given) if isinstance(given, str) and len(given) < 1024 else None
        if name and name in self._known:
            return self._known[name]
        image = read_image(
            given,
            origin,
            fetches=self._config.fetch_images,
            folder=folder,
            keeps_bytes=not self._spool,
        )
        if self._spool and image.data:
            image = self._known.get(image.digest) or image.on_disk(self._spool)
            self._known[image.digest] = image
        if name:
            self._known[name] = image
        return image


def _result(row: Future[Row] | Row) -> Row:
    return row if isinstance(row, Row) else row.result()


def _may_hold(value: Any) -> bool:
    """Whether it may be messages with an image. Text rows should pay little for the question."""
    if isinstance(value, str):
        return is_messages_text(value) and bool(_IMAGE_IN_TEXT.search(value))
    if isinstance(value, dict):
        if not value.keys() & {"role", "from"}:
            return any(map(_may_hold, value.values()))
        has_parts = isinstance(value.get("content", value.get("value")), list)
        return has_parts or not all(is_blank(value.get(key)) for key in IMAGE_KEYS)
    return isinstance(value, list | tuple) and any(map(_may_hold, value))
