"""Images inside other values, such as messages and columns, in the form that each reader takes."""

import base64
from collections.abc import Callable, Mapping
from io import BytesIO
from typing import Any

from baton.images.ref import ImageRef

MARK = "[image]"  # what a reader of text is shown for one


def refs_in(value: Any) -> list[ImageRef]:
    found: list[ImageRef] = []
    replaced(value, found.append)
    return found


def replaced(
    value: Any,
    change: Callable[[ImageRef], Any],
    as_part: Callable[[ImageRef], Any] | None = None,
) -> Any:
    """`value` with `change` of each image, at any depth. What holds no image is not copied.

    `as_part` gives what replaces a message's part as a whole.
    """
    if isinstance(value, ImageRef):
        return change(value)
    if isinstance(value, dict):
        if as_part and _is_part(value):
            return as_part(value["image"])
        items = {key: replaced(each, change, as_part) for key, each in value.items()}
        return value if all(items[key] is value[key] for key in value) else items
    if type(value) in (list, tuple):
        new = [replaced(each, change, as_part) for each in value]
        return value if all(a is b for a, b in zip(new, value, strict=True)) else type(value)(new)
    return value


def with_marks(value: Any) -> Any:
    """`value` for a reader of text. A message's parts become one string."""
    if not refs_in(value):
        return value
    if isinstance(value, ImageRef):
        return MARK
    if isinstance(value, dict):
        return {key: with_marks(each) for key, each in value.items()}
    if any(map(_is_part, value)):
        return "".join(MARK if _is_part(part) else part["text"] for part in value)
    return list(map(with_marks, value))


def prompt_images(content: Any, columns: Mapping[str, Any]) -> Any:
    """The argument `images`. A column of that name which holds something else stays what it is."""
    cells = (cell for name, cell in columns.items() if str(name).casefold() == "images")
    cell = next(cells, None)
    is_blank = cell is None or (isinstance(cell, str) and not cell.strip())
    return refs_in(content) or ([] if is_blank else cell)


def openai_part(image: ImageRef) -> dict[str, Any]:
    """It holds the file's own bytes, so the image is known again when it comes back."""
    data = image.read()
    url = f"data:{media_type(data)};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def media_type(data: bytes) -> str:
    from PIL import Image

    kind = Image.open(BytesIO(data)).get_format_mimetype()
    return "image/jpeg" if kind == "image/mpo" else str(kind)  # as many cameras save a JPEG


def _is_part(value: Any) -> bool:
    is_typed = isinstance(value, dict) and isinstance(value.get("image"), ImageRef)
    return is_typed and value.get("type") == "image"
