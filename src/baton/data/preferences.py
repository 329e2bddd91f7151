"""DPO data: rows as a prompt with a chosen and a rejected answer."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import takewhile
from operator import eq
from typing import TYPE_CHECKING, Any

from baton.chat.messages import Content, Notes, as_messages, is_trained, text_of
from baton.chat.renderer import Renderer
from baton.chat.turns import TurnTokenizer
from baton.choices import cell_text, choices_in, unpacked
from baton.config import DataConfig, DataSource
from baton.data.columns import MISSING, PROMPT_KEYS, Columns, Row, fold, folded, is_blank, lookup
from baton.data.content import read_messages, read_whole, refuse_clips, unpack, unpack_reply
from baton.data.conversations import Conversation, RowCollector, continued, with_reply
from baton.data.images import RowImages
from baton.data.placing import note_unseen, with_images
from baton.errors import DataError
from baton.records import Message
from baton.support.progress import counting

if TYPE_CHECKING:  # reading text needs no torch
    from baton.model.processor import Processor

_KEYS = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
_SHOWN = ("role", "content", "reasoning_content", "reasoning", "thinking", "tool_calls")

Answer = str | list[Message]


class _UnusableError(Exception):
    """A row states no preference. Public sets have a few such, which their users cannot mend."""


def load_preferences(
    source: DataSource,
    config: DataConfig,
    tokenizer: Any,
    stop_ids: frozenset[int],
    max_tokens: int | None,
    key: str,
    processor: "Processor | None" = None,
) -> tuple[list[Conversation], int]:
    """As `load_conversations`, but each row has two versions: the chosen, and the rejected."""
    notes, firsts = Notes(), tuple(chosen for chosen, _ in _KEYS)
    columns = Columns(config, (*PROMPT_KEYS, *firsts), firsts)
    renderer = Renderer(config, tokenizer, notes, processor)
    raw = Renderer(config.model_copy(update={"raw_text": True}), tokenizer, notes, processor)
    collector, reason = RowCollector(max_tokens, renderer.marks), ""
    with counting(f"Reading {key}", RowImages(config, columns, key).read(source)) as each:
        rows = list(each)
    _refuse_indices(rows, columns)
    with counting(f"Tokenizing {key}", rows) as each:
        for row in each:
            try:
                pair = _read_pair(row, columns, notes, renderer.is_raw)
            except _UnusableError as error:
                notes.add(row.origin, f"{(reason := str(error))}, so the row is skipped.")
                continue
            note_unseen(row, pair[0], notes, processor)
            is_text = pair[0].reply is not None
            collector.add(row, pair, TurnTokenizer(raw if is_text else renderer, stop_ids))
    notes.warn(key, len(rows))
    skipped = f"no row can be used. In the last, {reason}. Correct the rows."
    return collector.result(key, skipped if rows else None)


def _answer_keys(row: Row) -> tuple[str, str]:
    present = [pair for pair in _KEYS if lookup(row, pair[0]) is not MISSING] or _KEYS
    return next((pair for pair in present if not is_blank(lookup(row, pair[0]))), present[0])


def _refuse_indices(rows: Sequence[Row], columns: Columns) -> None:
    """One row's 0 and 1 may be its answers. If most rows of a layout fit, they are indices."""
    layouts: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        if not any(is_blank(lookup(row, name)) for name in _answer_keys(row)):
            layouts[tuple(row.columns)].append(row)
    for alike in layouts.values():
        fitting = [row for row in alike if _indexed_columns(row, columns)]
        if 2 * len(fitting) > len(alike):
            row, (chosen, rejected) = fitting[0], _answer_keys(fitting[0])
            raise DataError(
                f"{row.origin}: {chosen} is {lookup(row, chosen)!r} and {rejected} is "
                f"{lookup(row, rejected)!r}, which seem to select from "
                f"{' and '.join(_indexed_columns(row, columns))}, as in most rows. Put the "
                "two answers' texts there. If these are the answers, remove what they seem to "
                "select from, or show it through data.prompt_template."
            )


def _as_index(value: Any) -> str:
    with suppress(ValueError, TypeError, OverflowError):
        value = float(value)  # a table may have 1 as 1.0 or 1e+00
    return fold(cell_text(value))


def _indexed_columns(row: Row, columns: Columns) -> Sequence[str]:
    """The columns that both answers could be an index or a name of."""
    marks = [_as_index(lookup(row, name)) for name in _answer_keys(row)]
    if not all(marks):
        return ()
    in_prompt = columns.in_template or columns.prompt_keys
    cells = {key: value for key, value in folded(row).items() if key not in in_prompt}
    are_numbers = all(re.fullmatch(r"[0-9]{1,2}", mark) for mark in marks)
    if not columns.template and (choices := choices_in(row.columns)):  # shown under labels
        shown = {*choices.options, *choices.options.values()}
        return choices.columns if are_numbers and not shown.issuperset(marks) else ()
    stems = [key.removesuffix(marks[0]) for key in cells if key.endswith(marks[0])]
    found = [[stem + mark for mark in marks] for stem in stems if stem + marks[1] in cells]
    for key, value in cells.items() if are_numbers else ():
        items = unpacked(value)
        is_indexed = isinstance(items, list | tuple) and len(items) >= max(2, *map(int, marks))
        if is_indexed and not set(map(cell_text, items)).issuperset(marks):
            found.append([key])
    return found[0] if found else ()


def _read_pair(row: Row, columns: Columns, notes: Notes, is_raw: bool) -> list[Content]:
    names = _answer_keys(row)
    if lacking := [name for name in names if lookup(row, name) is MISSING]:
        raise DataError(
            f"{row.origin}: there is no column {' or '.join(lacking)} among "
            f"{', '.join(row.columns):.400}. Give each row a chosen and a rejected answer, or use "
            "`baton sft` for rows with one."
        )
    answers = [_answer(row, name) for name in names]
    keys = (key for key in columns.prompt_keys if not is_blank(lookup(row, key)))
    key, asked = columns.prompt(row)
    if not columns.template:  # rows of several layouts leave each other's columns empty
        filled = next(keys, key)
        # Beside an empty prompt, texts that begin alike are more likely answers than whole texts.
        if filled not in names or isinstance(answers[0], list):
            key, asked = filled, lookup(row, filled)
    chats = [read_messages(row, a, None, Notes()) for a in answers if isinstance(a, list)]
    are_whole = len(chats) == 2 and all(_has_own_prompt(chat) for chat in chats)
    if are_whole and columns.template:
        raise DataError(
            f"{row.origin}: {names[0]} and {names[1]} are whole conversations, which leaves no "
            "place for data.prompt_template. Remove that, or keep only the answers there."
        )
    # A text beside whole conversations repeats their prompt, though often not to the letter.
    if are_whole and (key in names or isinstance(unpack(row, key, asked), str)):
        pair = [read_whole(row, columns, *each, notes) for each in zip(names, answers, strict=True)]
    elif key in names:
        pair = _split_texts(row, columns, names, answers)
    else:
        content = read_whole(row, columns, key, asked, notes)
        pair = _after_prompt(row, content, key, asked, answers, notes, is_raw)
    pair = [with_images(row, each) for each in pair]
    if pair[0].reply is None:
        pair = _from_first_difference(pair)
    elif pair[0].reply == pair[1].reply:
        raise _UnusableError("both answers are the same")
    return [each._replace(read=columns.read(each.read | {key, *names}, "")) for each in pair]


def _has_own_prompt(chat: list[Message]) -> bool:
    return chat[0]["role"] != "assistant" and any(m["role"] == "user" for m in chat)


def _answer(row: Row, name: str) -> Answer:
    value = unpack_reply(row, name, lookup(row, name))
    if is_blank(value) or value == []:
        raise _UnusableError("an answer is empty")
    if isinstance(value, str | int | float | Decimal):
        return str(value)
    if isinstance(value, dict | list | tuple):
        return [value] if isinstance(value, dict) else list(value)
    raise DataError(
        f"{row.origin}: {name} holds a {type(value).__name__}, but an answer is text or a list of "
        "messages. Correct the row."
    )


def _after_prompt(
    row: Row,
    content: Content,
    key: str,
    asked: Any,
    answers: Sequence[Answer],
    notes: Notes,
    is_raw: bool,
) -> list[Content]:
    """Each answer behind one copy of the prompt, which `key` has as `asked`."""
    prompt, texts = content.prompt, [answer for answer in answers if isinstance(answer, str)]
    if key != "prompt" and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1] or prompt  # `messages` often repeats the chosen conversation
    if len(texts) == 2 and isinstance(asked, str) and all(t.startswith(asked) for t in texts):
        # "Hi! How can I help?" and "Hi there" do not repeat the prompt "Hi".
        rests = [text.removeprefix(asked) for text in texts]
        is_apart = all(r[:1].isspace() for r in rests) or (" " in asked and not asked[-1].isalnum())
        if is_apart and all(map(str.strip, rests)):
            answers = texts = rests
    if is_raw and isinstance(prompt, str) and len(texts) == 2:
        return [content._replace(reply=text) for text in texts]
    chats = [
        with_reply(as_messages(prompt), answer)
        if isinstance(answer, str)
        else continued(
            row, as_messages(prompt), read_messages(row, answer, content.tools, notes), asked
        )
        for answer in answers
    ]
    if (
        content.system
        and content.system.strip() in text_of(chats[0][0])
        and chats[0][0]["role"] == "system"
    ):
        content = content._replace(system=None)
    return [content._replace(prompt=chat) for chat in chats]


def _split_texts(
    row: Row, columns: Columns, names: Sequence[str], answers: Sequence[Answer]
) -> list[Content]:
    """Two whole texts. Their common words are the prompt, to which no template applies."""
    refuse_clips(row, row.columns)
    texts = [answer for answer in answers if isinstance(answer, str)]
    common = texts[0][: _shared_length(*texts)] if len(texts) == 2 else ""
    # Back to the space before the first word that differs, which belongs to that word's token.
    prompt = words[0] if (words := re.match(r"(?s).*(?=\s)", common)) else common
    if not prompt.strip():
        raise columns.no_prompt(row.origin, list(row.columns))
    for name, value in row.columns.items() if len(columns.prompt_keys) > 1 else ():
        if fold(name) not in names and isinstance(value, str) and len(value) > len(prompt):
            raise DataError(
                f"{row.origin}: the prompt could be {name}, or {prompt!r:.60}, with which both "
                f"answers begin. Set data.prompt_key={name} for the first, or "
                f"data.prompt_key={names[0]} for the second."
            )
    if not all(text[len(prompt) :].strip() for text in texts):
        raise _UnusableError("an answer is empty")
    if prompt.rfind("\n\nHuman:") > prompt.rfind("\n\nAssistant:"):  # as HH-RLHF writes turns
        raise _UnusableError("the two conversations do not answer the same prompt")
    return [Content(row.origin, prompt, None, text[len(prompt) :]) for text in texts]


def _from_first_difference(pair: Sequence[Content]) -> list[Content]:
    """The messages that both conversations begin with are the prompt, and have no loss."""
    chats = [as_messages(content.prompt) for content in pair]
    shown = [[[m.get(field) or None for field in _SHOWN] for m in chat] for chat in chats]
    shared = _shared_length(*shown)
    if shown[0] == shown[1]:
        raise _UnusableError("both answers are the same")
    for answer in (chat[shared:] for chat in chats):
        if answer and (not shared or answer[0]["role"] != "assistant"):
            raise _UnusableError("the two conversations do not answer the same prompt")
        trained = list(filter(is_trained, answer))
        if not trained or not all(text_of(m).strip() or m.get("tool_calls") for m in trained):
            raise _UnusableError("an answer is empty")
    prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in chats[0][:shared]]
    return [c._replace(prompt=prompt + chat[shared:]) for c, chat in zip(pair, chats, strict=True)]


def _shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))
