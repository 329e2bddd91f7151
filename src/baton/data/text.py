"""Reads a text file in whichever encoding and line ending it was saved."""

import codecs
import gzip
import logging
import re
import zlib
from pathlib import Path

from baton.errors import DataError

MAX_FILE_BYTES = 2 * 2**30

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}

log = logging.getLogger(__name__)


def read_text(path: Path) -> str:
    """Return the file's text, with "\\n" for every line ending and no byte-order mark."""
    text = _decode(path, _read_bytes(path))
    if "\r" in text:
        # "\r\r\n" is what a CSV writer leaves on Windows in a file opened as text.
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files joined end to end keep their marks, and DOS tools end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(
            f"{path}, line {line}: found a NUL byte, so the file is damaged or is not text. "
            "Save it again as UTF-8."
        )
    return _without_fence(text)


def _without_fence(text: str) -> str:
    """Take off a Markdown fence around the whole file, and keep the line numbers."""
    if (opening := re.match(r"```\w*(?=\n)", text)) and text.rstrip().endswith("\n```"):
        return text.rstrip()[opening.end() : -3]
    return text


def _read_bytes(path: Path) -> bytearray:
    with path.open("rb") as file:
        start = file.peek(4)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise DataError(f"{path} is a workbook or a zip archive. Save it as CSV, or unpack it.")
        stream = gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file
        data, size = bytearray(), path.stat().st_size
        try:
            while max(size, len(data)) <= MAX_FILE_BYTES:
                if not (chunk := stream.read(2**24)):
                    return data
                data += chunk
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    raise DataError(
        f"{path} holds more than {MAX_FILE_BYTES / 2**30:g} GiB of text, which is the limit for "
        "one file. Split it, or convert it to Parquet."
    )


def _decode(path: Path, data: bytearray) -> str:
    declared = _declared_encoding(data)
    encoding = declared or "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        start = error.start
    line = data[:start].decode(encoding).count("\n") + 1
    if not declared and _looks_like_windows_1252(data):
        near = data[max(0, start - 20) : start + 20].decode("cp1252")
        log.warning(
            f"{path} is not UTF-8, so it is read as Windows-1252. Line {line} then has {near!r}. "
            "If that is wrong, save the file as UTF-8."
        )
        return data.decode("cp1252")
    raise DataError(
        f"{path}, line {line}: the text is not valid {encoding.upper()}. Save the file as UTF-8."
    )


def _declared_encoding(data: bytearray) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    if re.match(rb"([^\0]\0){2}", data):
        return "utf-16-le"
    if re.match(rb"(\0[^\0]){2}", data):
        return "utf-16-be"
    return None


def _looks_like_windows_1252(data: bytearray) -> bool:
    # Any valid UTF-8 beyond ASCII means a damaged or mixed file. Long runs of high bytes mean
    # another script's code page, and five bytes have no meaning in Windows-1252.
    if not data.decode("utf-8", "ignore").isascii():
        return False
    return not re.search(rb"[\x80-\xff]{5}|[\x81\x8d\x8f\x90\x9d]", data)
