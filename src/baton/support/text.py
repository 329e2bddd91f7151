"""Decoding of text files, in whichever encoding and line ending they were saved."""

import logging
import math
import re
from pathlib import Path

import charset_normalizer

from baton.errors import DataError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Nearly any bytes decode as Windows-1252. Other scripts' code pages then tend to score above this.
_MAX_CHAOS = 0.5
# The library passes these too: valid UTF-8 beside the bad bytes, or a whole word of bad bytes.
_NOT_WESTERN = re.compile("[^\0-\x7f\udc80-\udcff]|[\udc80-\udcff]{5}")

log = logging.getLogger(__name__)


def decode_text(path: Path, data: bytes | bytearray, encoding: str | None = None) -> str:
    """The text in `data`, from `path`, with "\\n" for line endings and no byte-order mark."""
    text = data.decode(encoding) if encoding else _decode(path, data)
    del data  # it may be gigabytes
    if "\r" in text:
        # "\r\r\n" is what a CSV writer leaves on Windows in a file opened as text.
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files joined end to end keep their marks.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(
            f"{path}, line {line}: found a NUL byte, so the file is damaged, is not text, or is "
            "UTF-16 without a byte-order mark. Save it again as UTF-8."
        )
    # A Markdown fence around the whole file goes, and the line numbers stay.
    if (opening := re.match(r"```\w*(?=\n)", text)) and text.rstrip().endswith("\n```"):
        return text.rstrip()[opening.end() : -3]
    return text


def _decode(path: Path, data: bytes | bytearray) -> str:
    # Under any finite threshold the library drops valid UTF-8 that looks odd, such as a file of
    # symbols. Its preemptive mode would obey a "charset=" that is part of a prompt.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = next((each for each in matches if each.encoding == "utf_8"), matches.best())
    if match is not None and match.encoding != "cp1252":
        return str(match)
    start = re.search("[\udc80-\udcff]", text := data.decode("utf-8", "surrogateescape"))
    assert start
    line = text.count("\n", 0, start.start()) + 1
    if match is None or match.chaos > _MAX_CHAOS or _NOT_WESTERN.search(text):
        raise DataError(
            f"{path}, line {line}: the text is not valid UTF-8, nor does it read as Windows-1252 "
            "or as UTF-16 or UTF-32 with a byte-order mark. Save the file as UTF-8, or unpack it "
            "if it is compressed."
        )
    offset = len(text[: start.start()].encode())
    log.warning(
        f"{path} is not UTF-8, so it is read as Windows-1252. Line {line} then has "
        f"{str(match)[max(0, offset - 20) : offset + 20]!r}. If that is wrong, the file is damaged "
        "or in another encoding: save it as UTF-8."
    )
    return str(match)
