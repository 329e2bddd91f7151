"""An image's bytes, from its file, its address or its text."""

import base64
import binascii
import hashlib
import os
import stat
from functools import cache
from time import monotonic
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

MAX_BYTES = 64 * 2**20
FETCH_TIMEOUT_S = 30.0


class ImageError(Exception):
    """What is wrong with an image, as words that follow its name, and then the fix."""


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ImageError(f"has more than {MAX_BYTES >> 20} MiB, which is the limit. Resize it")


def read_file(path: str) -> bytes:
    try:
        found = os.stat(path)  # noqa: PTH116 (a path of the data's may be any text)
        if not stat.S_ISREG(found.st_mode):  # opening a pipe or a device may never return
            raise ImageError("is a folder, a pipe or a device. Name an image's file")
        check_size(found.st_size)
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read(found.st_size)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ImageError(f"cannot be read ({cause}). Check the path") from None


def from_base64(text: str) -> bytes:
    """Also in lines, without padding, or in the alphabet for URLs."""
    check_size(len(text) * 2 // 3)
    try:
        return base64.urlsafe_b64decode(unquote(text) + "==")
    except (binascii.Error, ValueError):
        raise ImageError("is not valid base64, and may be cut off. Encode it again") from None


def from_data_url(url: str) -> bytes:
    kind, _, text = url.partition(",")
    return from_base64(text) if kind.lower().endswith(";base64") else unquote_to_bytes(text)


def fetch(url: str) -> bytes:
    import httpx2

    data, deadline = bytearray(), monotonic() + FETCH_TIMEOUT_S
    try:
        with _client().stream("GET", url, timeout=FETCH_TIMEOUT_S) as response:
            if not response.is_success:
                raise ImageError(f"cannot be fetched (HTTP {response.status_code}). Check it")
            for chunk in response.iter_raw():  # not unpacked, which could take any memory
                data += chunk
                check_size(len(data))
                if monotonic() > deadline:
                    raise httpx2.ReadTimeout("")
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        is_late = isinstance(error, httpx2.TimeoutException)
        cause = f"it takes over {FETCH_TIMEOUT_S:g} s" if is_late else f"{error!s:.200}"
        raise ImageError(f"cannot be fetched ({cause}). Check it") from None
    return bytes(data)


@cache
def _client() -> Any:
    import httpx2

    return httpx2.Client(headers={"Accept-Encoding": "identity"}, follow_redirects=True)
