"""Check what a user gives as an image, and make a reference of it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

from baton.errors import DataError
from baton.images import files
from baton.images.files import ImageError
from baton.images.ref import ImageRef

# The keys under which a mapping holds its image. Beside `bytes`, a `path` is only a name.
SOURCES = ("bytes", "image", "image_url", "url", "base64", "data", "source", "path")
# How the files begin in base64.
BASE64_START = r"/9j/|iVBORw0KGg|UklGR|R0lGOD|Qk[0-3]|SUkqA|TU0AK|AAAA.GZ0eXBhdml"
IMAGE_ENDING = re.compile(
    r"\.(a?png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|p[pgb]m|hei[cf]|svg|eps|jp2|jxl)\s*$", re.I
)
CLIP_ENDING = re.compile(r"\.(mp[34]|m4[av]|mov|avi|mkv|webm|wav|flac|ogg)\s*$", re.I)

_INLINE = re.compile(rf"\s*(?:(?i:(data:)(?:[a-z]+/[\w.+-]+)?[;,])|(?:{BASE64_START})[\w+/]{{24}})")
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8", b"BM", b"II*\0", b"MM\0*")
_SIZE_KEYS = ("max_pixels", "min_pixels", "total_pixels", "resized_height", "resized_width")
_FORMS = "Give a path, a file's bytes, a data URL or a PIL image"


def read_image(
    given: Any,
    origin: str,
    *,
    allows_paths: bool = True,
    fetches: bool = False,
    folder: Path | None = None,
    keeps_bytes: bool = True,
) -> ImageRef:
    """Raises a `DataError` that names `origin`. `allows_paths` is false for what a client sends.

    A relative path starts at `folder`. Without `keeps_bytes`, a file is read again when needed.
    """
    from baton.images import decoding

    name, path = "an image", ""
    try:
        given = source_of(given)
        if isinstance(given, ImageRef):
            return given
        if hasattr(given, "getexif") or _is_array(given):
            data, *size = decoding.encode(given)
            return ImageRef(files.digest_of(data), size[0], size[1], data=data)
        if isinstance(given, bytes | bytearray | memoryview):
            data = bytes(given)
        elif not isinstance(given, str | os.PathLike):
            raise ImageError(f"is {'missing' if given is None else f'{given!r:.60}'}. {_FORMS}")
        elif is_inline(text := os.fsdecode(given).strip()):
            if re.match("data:(video|audio)/", text, re.I):
                raise _clip()
            is_url = text[:5].lower() == "data:"
            data = files.from_data_url(text) if is_url else files.from_base64(text)
        elif not allows_paths:
            raise ImageError("is a path or an address, which is not read here. Send a data URL")
        elif re.match(r"(?!file:)[a-z][\w+.-]*://", text, re.I):
            name = f"the image {re.sub(r'(?<=//)[^/]*@|[?].*', '', text)!r:.300}"  # no secrets
            data = _fetched(text, fetches)
        else:
            name = f"the image {(path := path_of(text, folder))!r:.300}"
            data = _read(path, text)
        files.check_size(len(data))
        width, height = decoding.measure(data)
    except ImageError as error:
        raise DataError(f"{origin}: {name} {error}.") from None
    kept = data if keeps_bytes or not path else b""
    return ImageRef(files.digest_of(data), width, height, path, kept)


def source_of(given: Any) -> Any:
    """What a mapping holds as its image, at any depth, or None. Other values stay."""
    while isinstance(given, Mapping):
        if key := next((key for key in _SIZE_KEYS if not is_absent(given.get(key))), None):
            raise ImageError(
                f"has its own {key}, but baton sizes all images alike. Remove that, and set "
                "model.processor_kwargs or resize the file"
            )
        given = next((given[key] for key in SOURCES if not is_absent(given.get(key))), None)
    return given


def is_absent(value: Any) -> bool:
    """A table fills in the keys that only other rows have."""
    return value is None or (
        isinstance(value, str | bytes | float) and (not value or value != value)
    )


def is_inline(value: Any) -> bool:
    """Whether it seems to be an image's file, as bytes or as text."""
    if isinstance(value, bytes):
        return value.startswith(_MAGIC) or value[4:11] == b"ftypavi"
    found = isinstance(value, str) and _INLINE.match(value)
    return bool(found and (found[1] or "." not in value))


def path_of(text: str, folder: Path | None) -> str:
    """In full, as workers have other working folders. Windows and macOS spell some otherwise."""
    if text[:5].lower() == "file:":
        text = re.sub(r"(?i)^file:(//(localhost(?=/))?)?", "", text)
        spellings = [text, unquote(text)]  # many write a path there as it is
    else:
        spellings = [text, text.replace("\\", "/")]
    spellings += [normalize(form, each) for each in spellings for form in ("NFC", "NFD")]
    # The name's bytes are UTF-8 also where the locale is not.
    spellings += [os.fsdecode(each.encode(errors="replace")) for each in spellings]
    start = (folder or Path()).absolute()
    paths = [str(start / os.path.expanduser(each)) for each in dict.fromkeys(spellings)]  # noqa: PTH111
    return next(filter(os.path.exists, paths), paths[0])


def _is_array(given: Any) -> bool:
    return hasattr(given, "__array_interface__") and given.ndim > 1


def _read(path: str, text: str) -> bytes:
    if CLIP_ENDING.search(path):
        raise _clip()
    if not (os.path.exists(path) or Path(text).is_absolute()):  # noqa: PTH110 (as it never raises)
        raise ImageError("is not there. Correct the path, or set data.image_folder to its start")
    return files.read_file(path)


def _fetched(url: str, fetches: bool) -> bytes:
    if not re.match("https?:", url, re.I):
        raise ImageError("is at an address that baton cannot fetch. Download it, and give its path")
    if not fetches:
        raise ImageError(
            "is an address, and baton fetches none unless asked. Download it, or for those in "
            "data set data.fetch_images=true"
        )
    return files.fetch(url)


def _clip() -> ImageError:
    return ImageError("is video or audio, but baton takes text and images only. Remove it")
