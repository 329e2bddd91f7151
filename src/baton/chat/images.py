"""Images in a conversation's text and ids.

In rendered text an image is a mark. In ids that come from such text, its tokens are its `key`, so
that they can be cut, joined and compared like any others. `placed` then gives the real ids.
"""

import re
import secrets
from collections.abc import Callable, Iterable
from itertools import groupby, islice
from typing import TYPE_CHECKING, NamedTuple

from baton.chat.messages import images_of, parts_of
from baton.errors import DataError
from baton.images import ImageRef
from baton.records import ImageSpan, Message, TokenIds

if TYPE_CHECKING:  # reading text needs no torch
    from baton.model.processor import Processor

_SECRET = f"qz{secrets.token_hex(8)}"  # so that no text of a user's is taken for a mark
_TYPED = f"{_SECRET}typedqz"  # a placeholder that a message spells out
_MARK = re.compile(rf"{_SECRET}w(\d+)h(\d+)k(\d+)qz")


class Placed(NamedTuple):
    """Token ids, and where their images lie in them."""

    ids: TokenIds
    images: tuple[ImageSpan, ...] = ()


class ImageMarks:
    """From messages with images to text with marks, and from there to ids."""

    def __init__(self, processor: "Processor | None") -> None:
        self._processor = processor
        self._numbers: dict[int, int] = {}  # one object for each id: an image has thousands

    def render(self, origin: str, chat: list[Message], render: Callable[..., str]) -> str:
        """The template prints each image's placeholder, or else gets that within the text."""
        images, processor = images_of(*chat), self._checked(origin, chat)
        placeholder = processor.placeholder
        try:
            text = render([_for_template(message, placeholder) for message in chat])
        except DataError:
            text = ""
        if text.count(placeholder) != len(images):
            text = render([_inlined(message, placeholder, processor.inline) for message in chat])
        first, *rest = text.split(placeholder)
        if len(rest) != len(images):
            raise DataError(
                f"{origin}: the messages have {len(images)} images, but the chat template prints "
                f"{len(rest)}. Move them to a user's message, or set data.chat_template."
            )
        marks = (f"{_SECRET}w{i.width}h{i.height}k{-i.key}qz" for i in images)
        marked = first + "".join(mark + after for mark, after in zip(marks, rest, strict=True))
        return marked.replace(_TYPED, placeholder)

    def encode(
        self, texts: list[str], encode: Callable[[list[str]], list[list[int]]]
    ) -> list[list[int]]:
        """The ids of texts with marks. Each is encoded whole, as the processor would do it."""
        if not any(_SECRET in text for text in texts):
            return encode(texts)
        expanded, keys = zip(*map(self._expanded, texts), strict=True)
        return list(map(self._keyed, encode(list(expanded)), keys))

    def placed(self, ids: Iterable[int], images: Iterable[ImageRef]) -> Placed:
        """The real ids. `images` has those whose keys are among them, in any order."""
        by_key = {image.key: image for image in images}
        if not by_key:
            return Placed(tuple(ids))
        assert self._processor
        real: list[int] = []
        spans, runs, left = [], [], 0
        for key, group in groupby(ids):
            tokens = list(group)
            while key < 0 and tokens:  # the same image may follow itself without a break
                image = by_key[key]
                left = left or self._processor.expansion(image.width, image.height).features
                count = min(left, len(tokens))
                runs.append((len(real), len(real) + count))
                real += [self._processor.token] * count
                tokens, left = tokens[count:], left - count
                if not left:
                    spans.append(ImageSpan(image, tuple(runs)))
                    runs = []
            real += tokens
        assert not left, "The ids are cut within an image."
        return Placed(tuple(real), tuple(spans))

    def _checked(self, origin: str, chat: list[Message]) -> "Processor":
        processor = self._processor
        if refusal := processor.refusal if processor else "the model takes text only":
            raise DataError(f"{origin}: there is an image, but {refusal}.")
        assert processor
        if any(message["role"] == "assistant" and images_of(message) for message in chat):
            raise DataError(
                f"{origin}: an assistant's message has an image, which a model cannot write. Move "
                "it to a message of the user's or a tool's."
            )
        for image in images_of(*chat):
            try:
                processor.expansion(image.width, image.height)
            except DataError as error:
                raise DataError(f"{origin}: {error}") from None
        return processor

    def _expanded(self, text: str) -> tuple[str, list[int]]:
        """Also gives what each image token is to become. One that was typed stays as it is."""
        assert self._processor
        processor, pieces = self._processor, iter(_MARK.split(text))
        token = processor.own.tokenizer.convert_ids_to_tokens(processor.token)
        texts, keys = [], []
        for piece in pieces:
            texts.append(piece)
            keys += [processor.token] * piece.count(token)
            if numbers := list(map(int, islice(pieces, 3))):
                expansion = processor.expansion(*numbers[:2])
                texts.append(expansion.text)
                keys += [-numbers[2]] * expansion.features
        return "".join(texts), keys

    def _keyed(self, ids: list[int], keys: list[int]) -> list[int]:
        assert self._processor
        token, left, shared = self._processor.token, iter(keys), self._numbers.setdefault
        assert ids.count(token) == len(keys)
        return [next(left) if each == token else shared(each, each) for each in ids]


def _for_template(message: Message, placeholder: str) -> Message:
    """Some templates take any part with the key `image` for one, and others print what it holds."""
    content = message.get("content")
    if not isinstance(content, list):
        return message | {"content": content and content.replace(placeholder, _TYPED)}
    parts = [
        {"type": "image"}
        if part["type"] == "image"
        else part | {"text": part["text"].replace(placeholder, _TYPED)}
        for part in content
    ]
    return message | {"content": parts}


def _inlined(message: Message, placeholder: str, inline: str) -> Message:
    message = _for_template(message, placeholder)
    if not isinstance(message["content"], list):
        return message
    return message | {"content": "".join(part.get("text", inline) for part in parts_of(message))}
