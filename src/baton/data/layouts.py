"""Joins the columns over which public data sets spread one task."""

import re
from collections.abc import Iterator
from typing import Any

from baton.choices import LIST_KEYS, as_listed, choices_in, unpacked
from baton.data.columns import MISSING, is_blank, lookup
from baton.data.rows import Row
from baton.records import Message

# What a question is about, in the order in which it is shown.
PASSAGE_KEYS = (
    *("instruction", "context", "contexts", "passage", "article", "document", "story"),
    *("paragraph", "body", "premise"),
)
_TEXT_FIELDS = ("title", "text", "content", "sentences", "contexts", "paragraph_text")


def whole_task(row: Row, key: str, prompt: str | list[Message]) -> tuple[Any, set[str]]:
    """`prompt`, from the column `key`, with the rest of its task, and the columns that gave that.

    What the prompt already holds is not repeated.
    """
    if isinstance(prompt, str):
        text, read = _joined(row, key, prompt, prompt)
        turns = list(_history(row))
        chat = [*turns, {"role": "user", "content": text}]
        return (chat, read | {"history"}) if turns else (text, read)
    places = [place for place, message in enumerate(prompt) if message["role"] == "user"]
    if not places:
        return prompt, set()
    asked, seen = prompt[places[-1]], "\n".join(m.get("content", "") for m in prompt)
    text, read = _joined(row, key, asked["content"], seen, is_chat=True)
    return [m | {"content": text} if m is asked else m for m in prompt], read


def _joined(
    row: Row, key: str, question: str, seen: str, is_chat: bool = False
) -> tuple[str, set[str]]:
    parts, read = list[str](), set[str]()
    for name in PASSAGE_KEYS:
        # Beside messages, an instruction is as a rule what they were made from.
        if name == key or (is_chat and name == "instruction"):
            continue
        if passage := _passage(lookup(row, name)):
            read.add(name)
            parts += [] if _holds("\n".join([*parts, seen]), passage) else [passage]
    parts.append(question)
    if not is_chat and "instruction" in read | {key} and key != "input":  # Alpaca's
        read.add("input")
        given = lookup(row, "input")
        text = "" if is_blank(given) or given == "<noinput>" else str(given)
        parts += [text] if text and not _holds(seen, text) else []
    if choices := choices_in(row.columns, lookup(row, "answer")):
        read |= {name.casefold() for name in choices.columns}
        if not as_listed(choices.options, seen):
            parts.append("\n".join(f"{label}. {text}" for label, text in choices.options.items()))
    else:
        for name in LIST_KEYS:  # options that are already one text
            if isinstance(text := unpacked(lookup(row, name)), str) and re.search("[\n,;|]", text):
                read.add(name)
                parts += [] if _holds(seen, text) else [text]
    return "\n\n".join(parts), read


def _passage(value: Any) -> str:
    """The text of a passage, of a list of them, or of those that have titles."""
    if isinstance(value, str):
        inner = unpacked(value)
        return (not isinstance(inner, str) and _passage(inner)) or value.strip()
    if isinstance(value, dict):
        fields = [value[name] for name in _TEXT_FIELDS if name in value]
        if len(fields) > 1 and all(isinstance(field, list) for field in fields):  # in parallel
            return _passage(
                [dict(zip(_TEXT_FIELDS, each, strict=False)) for each in zip(*fields, strict=False)]
            )
        texts = [value[name] for name in _TEXT_FIELDS if name in value]
        return "\n".join(filter(None, map(_passage, texts)))
    if isinstance(value := unpacked(value), list | tuple):
        is_flat = all(isinstance(each, str) for each in value)
        return ("\n" if is_flat else "\n\n").join(filter(None, map(_passage, value)))
    return ""


def _holds(text: str, part: str) -> bool:
    """A single word may be there by chance, unless it has a line to itself."""
    words = part.split()
    if len(words) == 1 and len(words[0]) < 20:
        return words[0] in map(str.strip, text.splitlines())
    return " ".join(words) in " ".join(text.split())


def _history(row: Row) -> Iterator[Message]:
    """Alpaca's earlier turns, as pairs of an instruction and its reply."""
    pairs = unpacked(lookup(row, "history"))
    if lookup(row, "instruction") is MISSING or not isinstance(pairs, list):
        return
    for pair in pairs:
        match pair:
            case [str(asked), str(said)]:
                yield {"role": "user", "content": asked}
                yield {"role": "assistant", "content": said}
