"""Images that come in the middle of an episode: from a tool, an agent or its client."""

import re
from collections.abc import Callable
from os import PathLike
from typing import Any

from PIL.Image import Image

from baton.images import ImageRef
from baton.images.reading import SOURCES

# Raises DataError for a width and height that the model refuses. None if it takes no images.
CheckSize = Callable[[int, int], object] | None

_FILE_START = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)
_SOURCES = {*SOURCES, "video", "video_url"}
_BESIDES = ("type", "detail", "mimeType", "mime_type")
_KINDS = dict.fromkeys(("image", "image_url", "input_image"), "image")
_KINDS |= dict.fromkeys(("video", "video_url"), "video")


def is_image(value: Any) -> bool:
    """Whether it can be nothing else."""
    is_file = isinstance(value, bytes | bytearray) and _FILE_START.match(value)
    return bool(is_file) or isinstance(value, Image | ImageRef)


def kind_of_media(value: Any) -> str | None:
    """What it is, if it is an image, or a message's part with an image or a video."""
    if is_image(value):
        return "image"
    if not (isinstance(value, dict) and isinstance(value.get("type"), str)):
        return None
    is_part = value.keys() & _SOURCES and value.keys() <= {*_BESIDES, *_SOURCES}
    return _KINDS.get(value["type"]) if is_part else None


def as_part(item: Any) -> Any:
    """An item of a message's content, which may be text or an image without a part around it."""
    if isinstance(item, str):
        return {"type": "text", "text": item}
    is_bare = isinstance(item, bytes | PathLike) or is_image(item)
    return {"type": "image", "image": item} if is_bare else item
