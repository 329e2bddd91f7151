"""Put the images of a row's column into their places in its messages."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from baton.chat.messages import Content, Notes, as_messages, images_of, parts_of, text_of
from baton.data.columns import Row, fold, unread_columns
from baton.errors import DataError
from baton.images import ImageRef
from baton.images.parts import MARK
from baton.images.reading import IMAGE_ENDING, is_inline
from baton.records import Message

if TYPE_CHECKING:  # reading text needs no torch
    from baton.model.processor import Processor

_SLOT = {"type": "image", "image": None}  # a part that leaves its image to the column


def with_images(row: Row, content: Content) -> Content:
    """The last step of reading a prompt, so that all the others work on its text."""
    if not (row.image_column or (isinstance(content.prompt, list) and images_of(*content.prompt))):
        return content
    holder = row.image_column or "a column named images"
    chat = placed(row.origin, as_messages(content.prompt), row.images, holder)
    if not images_of(*chat):
        return content
    return content._replace(prompt=chat, read=content.read | {fold(row.image_column)})


def placed(
    origin: str, chat: list[Message], images: Sequence[ImageRef], holder: str
) -> list[Message]:
    """They fill the empty parts, or else the marks, or else go before the first user's text."""
    held: list[ImageRef | None] = list(images_of(*chat))
    if held and None not in held:  # the column can only repeat them
        if images and set(images) != set(held):
            raise DataError(
                f"{origin}: {holder} has other images than the messages' parts. Keep them in one "
                "of the two places."
            )
        return chat
    places = 'part(s) like {"type": "image"}' if held else f"{MARK} mark(s)"
    if not held:
        chat = [m if m["role"] == "assistant" else _with_slots(m) for m in chat]
    if images and not images_of(*chat):
        first = next((n for n, m in enumerate(chat) if m["role"] == "user"), 0)
        parts = [_SLOT] * len(images) + [p for p in parts_of(chat[first]) if p["text"]]
        chat[first] = chat[first] | {"content": parts}
    if (count := sum(each is None for each in images_of(*chat))) != len(images):
        raise DataError(
            f"{origin}: the prompt has {count} {places}, but there are {len(images)} image(s) in "
            f"{holder}. Give one image for each."
        )
    left = iter(images)
    return [_filled(message, left) for message in chat]


def note_unseen(row: Row, content: Content, notes: Notes, processor: "Processor | None") -> None:
    """For a row whose prompt has no image, although it seems to have one."""
    if not images_of(*(chat := as_messages(content.prompt))):
        is_marked = any(MARK in text_of(each) for each in chat if each["role"] != "assistant")
        if is_marked and processor and not processor.refusal:
            fix = "Give it one in a column named images, or set data.image_key."
            notes.add(row.origin, f"the prompt has an {MARK} mark, but the row has no image. {fix}")
        for name in unread_columns(row.columns, content.read):
            if name in row.pictured or _seems_image(row.columns[name]):
                key = "data.prompt_key" if name in row.pictured else "data.image_key"
                fix = f"If it should, set {key}={name:.60}."
                notes.add(row.origin, f"the model does not see the image in {name:.60}. {fix}")


def _seems_image(value: Any) -> bool:
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    is_named = isinstance(value, str) and IMAGE_ENDING.search(value[-8:])
    return bool(is_named) or is_inline(value) or hasattr(value, "getexif")


def _with_slots(message: Message) -> Message:
    first, *rest = text_of(message).split(MARK)
    parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
    for text in rest:
        parts += [_SLOT, {"type": "text", "text": text}]
    return message | {"content": [p for p in parts if p.get("text") != ""]} if rest else message


def _filled(message: Message, images: Iterator[ImageRef]) -> Message:
    if not images_of(message):
        return message
    parts = [p | {"image": next(images)} if p == _SLOT else p for p in parts_of(message)]
    return message | {"content": parts}
