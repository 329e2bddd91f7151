"""Loads a data source as tokenised prompts."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from baton.config import DataConfig, DataSource
from baton.data.columns import MISSING, Columns, lookup
from baton.data.content import Content, read_content
from baton.data.rows import Notes, Row
from baton.data.sources import read_rows
from baton.data.templates import Encoder
from baton.errors import DataError
from baton.records import Prompt

_BATCH_ROWS = 512

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class PromptSet:
    prompts: list[Prompt]
    dropped: int  # rows that were too long after templating


def load_prompts(
    source: DataSource, config: DataConfig, tokenizer: Any, max_tokens: int | None, key: str
) -> PromptSet:
    """Read, check and tokenise `source`, and drop prompts of more than `max_tokens` tokens.

    `key` is "data.train" or "data.val". `config.chat_template` is set on `tokenizer`, so that
    the exported model carries the template that it was trained under.
    """
    notes = Notes()
    prompts: list[Prompt] = []
    too_long: list[tuple[int, str]] = []
    for prompt in _prompts(source, config, tokenizer, key, notes):
        if max_tokens is None or len(prompt.token_ids) <= max_tokens:
            prompts.append(prompt)
        else:
            too_long.append((len(prompt.token_ids), prompt.origin))
    total = len(prompts) + len(too_long)
    notes.warn(key, total)
    if not total:
        raise DataError(f"{key} has 0 rows. Give it at least one.")
    if not prompts:
        raise DataError(
            f"{key}: all {total} prompts are longer than {max_tokens} tokens after templating, "
            f"and the shortest has {min(too_long)[0]}. Raise data.max_prompt_tokens."
        )
    if too_long:
        log.warning(
            f"{key}: dropped {len(too_long)} of {total} prompts that are longer than "
            f"{max_tokens} tokens after templating (first: {too_long[0][1]}; the longest has "
            f"{max(too_long)[0]}). Raise data.max_prompt_tokens to keep them."
        )
    return PromptSet(prompts, len(too_long))


def _prompts(
    source: DataSource, config: DataConfig, tokenizer: Any, key: str, notes: Notes
) -> Iterator[Prompt]:
    encoder = Encoder(config, tokenizer, notes)
    examples = enumerate(_examples(source, config, key, notes))
    while batch := list(islice(examples, _BATCH_ROWS)):
        encoded = encoder.encode([content for _, (_, content, _) in batch])
        for (index, (row, content, answer)), ids in zip(batch, encoded, strict=True):
            if not ids:
                raise DataError(
                    f"{row.origin}: the prompt gives no tokens. Check the row, the tokenizer "
                    "and the chat template."
                )
            label = lookup(row, "data_source")
            label = None if _is_blank(label) else str(label)
            yield Prompt(index, row.origin, content.prompt, ids, answer, label, row.columns)


def _examples(
    source: DataSource, config: DataConfig, key: str, notes: Notes
) -> Iterator[tuple[Row, Content, Any]]:
    """Yield each row with its checked prompt and its answer."""
    columns = Columns(config)
    unanswered: list[Row] = []
    has_answers = False
    for row in read_rows(source, columns, key):
        content = read_content(row, *columns.prompt(row), notes)
        answer = columns.answer(row)
        has_answers |= answer is not MISSING
        if _is_blank(answer) and content.reply:
            answer = content.reply
        if _is_blank(answer):
            unanswered.append(row)
            answer = answer if isinstance(answer, str) else None
        yield row, content, answer
    if has_answers:
        for row in unanswered:
            notes.add(row.origin, "the answer is missing or empty. Fill it in if rewards need it.")
    elif config.answer_key and unanswered:
        raise columns.no_answer(unanswered[0])


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    # NaN is how pandas writes a missing value.
    return value is MISSING or value is None or (isinstance(value, float) and math.isnan(value))
