"""Loads a data source as conversations to imitate, with the loss on their assistant turns."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from baton.config import DataConfig, DataSource
from baton.data.columns import CONVERSATION_KEYS, MISSING, REPLY_KEYS, Columns, lookup
from baton.data.content import Content, read_message, read_whole, unpack
from baton.data.prompts import is_blank, source_of
from baton.data.rows import Notes, Row, report_lengths
from baton.data.sources import read_rows
from baton.data.templates import Encoder
from baton.data.turns import Turn, Turns
from baton.errors import DataError
from baton.records import Example, Message


class _Sequence(NamedTuple):
    """Five bytes a token, where an `Example` takes about fifty."""

    ids: "array[int]"
    mask: bytearray  # for the ids after the first prompt


@dataclass(frozen=True, slots=True)
class Conversation:
    """One row. It has several sequences where the template rewrites a turn once another follows."""

    origin: str
    source: str | None  # the row's `data_source`
    digest: int  # of its text: a template may print the date, so the ids can change
    sequences: Sequence[_Sequence]

    @property
    def length(self) -> int:
        return max(len(sequence.ids) for sequence in self.sequences)

    @property
    def loss_tokens(self) -> int:
        return sum(sequence.mask.count(1) for sequence in self.sequences)

    def examples(self) -> list[Example]:
        """They are stale, as no sampler's log-probabilities stand behind them."""
        return [
            Example(
                prompt_ids=tuple(ids[: -len(mask)]),
                response_ids=tuple(ids[-len(mask) :]),
                response_mask=tuple(mask),
                sampler_logprobs=(0.0,) * len(mask),
                advantage=1.0,
                is_stale=True,
            )
            for ids, mask in self.sequences
        ]


def load_conversations(
    source: DataSource,
    config: DataConfig,
    tokenizer: Any,
    stop_ids: frozenset[int],
    max_tokens: int | None,
    key: str,
) -> tuple[list[Conversation], int]:
    """The rows of up to `max_tokens` tokens, and the number of longer ones, which are dropped."""
    notes, columns = Notes(), Columns(config, CONVERSATION_KEYS, REPLY_KEYS)
    encoder = Encoder(config, tokenizer, notes)
    turns_of = Turns(encoder, tokenizer, stop_ids, notes).last_first
    kept: list[Conversation] = []
    too_long: list[tuple[int, str]] = []
    for row in read_rows(source, columns, key):
        content = _read(row, columns, notes)
        if not encoder.is_raw or not isinstance(content.prompt, str):
            content = _as_chat(content, notes)
        turns = []
        for turn in turns_of(content):
            if max_tokens and (length := sum(map(len, turn))) > max_tokens:
                too_long.append((length, row.origin))
                break
            turns.append(turn)
        else:
            text = json.dumps(content[1:], default=lambda value: type(value).__name__)
            digest = xxh3_64_intdigest(text.encode())
            kept.append(Conversation(row.origin, source_of(row), digest, _joined(turns[::-1])))
    notes.warn(key, len(kept) + len(too_long))
    fix = "Raise data.max_row_tokens, up to the model's context, or shorten them."
    report_lengths(key, "rows", len(kept), too_long, max_tokens, fix)
    return kept, len(too_long)


def _read(row: Row, columns: Columns, notes: Notes) -> Content:
    """A prompt with its reply, or messages that hold theirs."""
    # Rows of both forms in one table leave each other's columns empty.
    filled = ((key, v) for key in columns.prompt_keys if not is_blank(v := lookup(row, key)))
    key, value = next(filled, None) or columns.prompt(row)
    content = read_whole(row, key, value, notes)
    prompt = content.prompt
    if key != "prompt" and not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        return content
    names = [name for name in columns.answer_keys if not is_blank(lookup(row, name))]
    if not names:
        if columns.answer_keys != REPLY_KEYS and columns.answer(row) is MISSING:
            raise columns.no_answer(row)
        if isinstance(prompt, str):
            raise _no_reply(row.origin)
        return content
    if len(names) > 1:
        notes.add(
            row.origin,
            f"the reply is taken from {names[0]}, not {names[1]}. Set data.answer_key to choose.",
        )
    reply = lookup(row, names[0])
    if not (isinstance(prompt, str) and isinstance(reply, str)):  # or it is text, even if JSON
        reply = unpack(row, names[0], reply)
    if isinstance(reply, list | tuple):
        messages = [read_message(row, message, notes) for message in reply]
        return content._replace(prompt=_messages(prompt) + messages)
    if isinstance(reply, bool) or not isinstance(reply, str | int | float | Decimal):
        raise DataError(
            f"{row.origin}: {names[0]} holds a {type(reply).__name__}, but a reply is text or a "
            "list of messages. Correct the row, or set data.answer_key to another column."
        )
    return content._replace(reply=str(reply))


def _as_chat(content: Content, notes: Notes) -> Content:
    origin, messages = content.origin, _messages(content.prompt)
    if content.reply is not None:
        is_open = messages[-1]["role"] == "assistant"  # the reply continues that turn
        last = messages.pop() if is_open else {"role": "assistant"}
        messages.append(last | {"content": last.get("content", "") + content.reply})
    if messages[0]["role"] == "assistant":
        messages[0] = messages[0] | {"weight": 0}
        notes.add(
            origin, "the first turn is the assistant's, and is context, as nothing prompts it."
        )
    trained = [m for m in messages if m["role"] == "assistant" and m.get("weight") != 0]
    if not trained:
        raise _no_reply(origin)
    if not all(m.get("content", "").strip() or m.get("tool_calls") for m in trained):
        raise DataError(f"{origin}: an assistant turn is empty. Fill it in or remove it.")
    if any(m["role"] == "user" and not m.get("content", "").strip() for m in messages):
        notes.add(origin, "a user's turn is empty. Fill it in, unless that is meant.")
    if messages[-1]["role"] != "assistant":
        notes.add(origin, "messages follow the last assistant turn, and are left out.")
    return content._replace(prompt=messages, reply=None)


def _messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def _no_reply(origin: str) -> DataError:
    return DataError(
        f"{origin}: the row has no assistant turn to learn from. Add one to its messages, or a "
        f"reply in one of the columns {', '.join(REPLY_KEYS)}, or set data.answer_key to the "
        "column that has it."
    )


def _joined(turns: Sequence[Turn]) -> list[_Sequence]:
    """A turn joins the sequence before it only if its prompt begins with exactly those ids."""
    sequences: list[_Sequence] = []
    for prompt_ids, reply_ids in turns:
        prompt = array("I", prompt_ids)
        if not sequences or prompt[: len(sequences[-1].ids)] != sequences[-1].ids:
            sequences.append(_Sequence(prompt, bytearray()))
        ids, mask = sequences[-1]
        between = prompt[len(ids) :]
        mask.extend(bytes(len(between)) + b"\1" * len(reply_ids))
        ids.extend(between + array("I", reply_ids))
    return sequences
