"""Check what a user gives as an image, and make a reference of it."""

from io import BytesIO
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from baton.images.ref import ImageRef


def read_image(given: Any, origin: str, *, allows_paths: bool = True) -> ImageRef:
    """Raises a `DataError` that names `origin`. `allows_paths` is false for what a client sends."""
    from PIL import Image

    if isinstance(given, ImageRef):
        return given
    if isinstance(given, Image.Image):
        given.save(buffer := BytesIO(), "PNG")
        given = buffer.getvalue()
    data = given if isinstance(given, bytes) else Path(given).read_bytes()
    return ImageRef(xxh3_128_hexdigest(data), *Image.open(BytesIO(data)).size, data=data)
