"""The images of rows that were passed from Python, as files that a line of JSON can name."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.config import DataConfig
from baton.errors import DataError
from baton.images import read_image
from baton.images.parts import kinds_of
from baton.images.values import media_type


@dataclass(frozen=True, slots=True)
class RowImageWriter:
    """Gives a row that has the same images when it is read from a file, wherever that lies."""

    folder: Path
    config: DataConfig

    def stored(self, value: Any, is_image: bool = False) -> Any:
        if isinstance(value, list | tuple):
            return [self.stored(each, is_image) for each in value]
        if isinstance(value, dict):
            is_image = is_image or ("type" in value and kinds_of(value) == {"image"})
            keys = ("image", "images", (self.config.image_key or "image").casefold())
            return {
                key: self.stored(each, key != "type" and (is_image or str(key).casefold() in keys))
                for key, each in value.items()
            }
        if not is_image or value is None:
            return value
        if isinstance(value, str | os.PathLike):  # which Path.is_file may find too long
            is_here = not self.config.image_folder and os.path.isfile(value)  # noqa: PTH113
            return str(Path(value).absolute()) if is_here else value
        with suppress(DataError):  # something else under that name
            return self._write(value)
        return value

    def _write(self, given: Any) -> str:
        data = (image := read_image(given, "")).read()
        path = self.folder / f"{image.digest}.{media_type(data).partition('/')[2]}"
        if not (path.exists() and path.stat().st_size == len(data)):  # a kill may have cut it
            self.folder.mkdir(exist_ok=True)
            path.write_bytes(data)
        return str(path.absolute())
