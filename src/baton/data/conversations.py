"""Loads a data source as conversations to imitate, with the loss on their assistant turns."""

import json
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from baton.config import DataConfig, DataSource
from baton.data.columns import (
    CONVERSATION_KEYS,
    REPLY_KEYS,
    Columns,
    unread_columns,
)
from baton.data.content import Content
from baton.data.messages import is_trained
from baton.data.prompts import source_of
from baton.data.rows import Notes, report_lengths
from baton.data.sources import read_rows
from baton.data.targets import Targets, as_chat
from baton.data.templates import Encoder
from baton.data.turns import Turn, Turns
from baton.errors import DataError
from baton.records import Example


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
    unread: tuple[str, ...] = ()  # its columns that nothing reads
    is_joined: bool = False  # whether more than the columns of its prompt and reply shape it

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
    turns_of = Turns(encoder, tokenizer, stop_ids, notes)
    kept: list[Conversation] = []
    too_long: list[tuple[int, str]] = []
    rows = list(read_rows(source, columns, key))
    targets = Targets(rows, columns, notes)
    for row in rows:
        if (content := targets.read(row)) is None:
            continue
        found: Iterable[Turn]
        if not content.prompt:
            found = [turns_of.of_text(row.origin, content.reply or "")]
        else:
            if not encoder.is_raw or not isinstance(content.prompt, str):
                content = as_chat(content, notes)
            found = turns_of.last_first(content)
        turns = []
        for turn in found:
            if max_tokens and (length := sum(map(len, turn))) > max_tokens:
                too_long.append((length, row.origin))
                break
            turns.append(turn)
        else:
            unread = tuple(unread_columns(row.columns, content.read))
            is_joined = bool(content.is_joined or content.system or content.template_kwargs)
            sequences = _joined(turns[::-1])
            kept.append(
                Conversation(
                    row.origin, source_of(row), _digest(content), sequences, unread, is_joined
                )
            )
    notes.warn(key, len(rows))
    if rows and not (kept or too_long):
        raise DataError(f"{key}: all {len(rows)} rows are marked label: false, or have no text.")
    fix = "Raise data.max_row_tokens, up to the model's context, or shorten them."
    report_lengths(key, "rows", len(kept), too_long, max_tokens, fix)
    return kept, len(too_long)


def _digest(content: Content) -> int:
    flags = [] if isinstance(content.prompt, str) else content.prompt
    # A flag other than `weight` takes these turns out of the loss.
    masked = [
        m for m in flags if m["role"] == "assistant" and m.get("weight") != 0 and not is_trained(m)
    ]
    more = [each for each in (content.system, dict(content.template_kwargs), masked) if each]
    text = json.dumps([*content[1:4], *more], default=lambda value: type(value).__name__)
    return xxh3_64_intdigest(text.encode())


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
