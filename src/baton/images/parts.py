"""A message's content as a list of parts, in the layouts of transformers and OpenAI."""

from collections.abc import Callable, Iterable
from typing import Any

from baton.errors import DataError
from baton.images.ref import ImageRef

_SOURCES = ("image", "image_url", "url", "path", "base64")  # the keys that may hold a part's image


def read_parts(
    parts: Iterable[Any], origin: str, read: Callable[[Any], ImageRef]
) -> str | list[dict[str, Any]]:
    """Text, or where there is an image, parts of the two kinds that baton keeps.

    `read` gets what each image's part holds, which is None if that is left to a column.
    """
    found: list[dict[str, Any]] = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("text", "input_text") and isinstance(part.get("text"), str):
            found.append({"type": "text", "text": part["text"]})
        elif kind in ("image", "image_url", "input_image"):
            given = next((part[key] for key in _SOURCES if part.get(key) is not None), None)
            found.append({"type": "image", "image": read(given)})
        else:
            raise DataError(
                f"{origin}: a message holds {part!r:.60}, but baton takes text and images only."
            )
    return found if any("image" in part for part in found) else "".join(p["text"] for p in found)
