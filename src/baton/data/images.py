"""A row's images: those of its column, and their places in its messages."""

from typing import Any

from baton.chat.messages import Content, as_messages, images_of, parts_of
from baton.data.columns import Row, fold
from baton.errors import DataError
from baton.images import ImageRef, read_image
from baton.records import Message

MARK = "<image>"


def with_images(row: Row, content: Content) -> Content:
    """`content` with the images of the row's column in their places."""
    given: Any = next((v for n, v in row.columns.items() if fold(n) in ("image", "images")), None)
    if given is None or (isinstance(given, str) and not given.endswith((".png", ".jpg"))):
        given = []
    images = [read_image(g, row.origin) for g in (given if isinstance(given, list) else [given])]
    chat = as_messages(content.prompt)
    slots = sum(image is None for image in images_of(*chat))
    if not (images or slots):
        return content
    if not slots:
        first = next(place for place, message in enumerate(chat) if message["role"] == "user")
        parts = [{"type": "image", "image": None}] * len(images) + parts_of(chat[first])
        chat[first], slots = chat[first] | {"content": parts}, len(images)
    if slots != len(images):
        raise DataError(f"{row.origin}: there are {len(images)} images for {slots} places.")
    return content._replace(prompt=[_filled(message, images) for message in chat])


def _filled(message: Message, images: list[ImageRef]) -> Message:
    if not images_of(message):
        return message
    parts = [
        p | {"image": p["image"] or images.pop(0)} if "image" in p else p for p in parts_of(message)
    ]
    return message | {"content": parts}
