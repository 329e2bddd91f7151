"""A message's content as a list of parts, in the layouts of transformers, OpenAI and Qwen."""

from collections.abc import Callable, Iterable
from typing import Any

from baton.errors import DataError
from baton.images.files import ImageError
from baton.images.reading import is_absent, source_of
from baton.images.ref import ImageRef

MARK = "<image>"  # stands for an image in a row's text


def read_parts(
    parts: Iterable[Any], origin: str, read: Callable[[Any], ImageRef]
) -> str | list[dict[str, Any]]:
    """Text, or where there is an image, parts of the two kinds that baton keeps.

    `read` gets what each image's part holds, which is None if that is left to a column.
    """
    found: list[dict[str, Any]] = []
    for part in parts:
        kinds = kinds_of(part)
        if kinds == {"text"} and isinstance(part.get("text"), str):
            found.append({"type": "text", "text": part["text"]})
        elif kinds == {"image"}:
            try:
                given = source_of(part)
            except ImageError as error:
                raise DataError(f"{origin}: an image {error}.") from None
            found.append({"type": "image", "image": read(given)})
        elif clips := kinds & {"video", "audio"}:
            raise DataError(
                f"{origin}: a message holds {min(clips)}, but baton takes text and images only. "
                "Remove it."
            )
        else:
            raise DataError(
                f"{origin}: a message holds {part!r:.60}, but each part must be a text or an "
                'image, like {"type": "text", "text": "..."} or {"type": "image", "image": ...}.'
            )
    return found if any("image" in part for part in found) else "".join(p["text"] for p in found)


def kinds_of(part: Any) -> set[str]:
    """What its type and its filled keys say that it is."""
    if not isinstance(part, dict):
        return set()
    filled = (key for key, value in part.items() if not is_absent(value))
    kinds = {_kind(name) for name in filled} & {"text", "image", "video", "audio"}
    if not is_absent(part.get("type")):
        kinds.add(_kind(part["type"]))
    is_marked = "image" in kinds and str(part.get("text")).strip() == MARK
    return kinds - {"text"} if is_marked else kinds


def _kind(name: Any) -> str:
    return str(name).removeprefix("input_").removesuffix("_url")
