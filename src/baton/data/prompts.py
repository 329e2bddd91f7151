"""Loads a data source as tokenised prompts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from baton.config import DataConfig, DataSource
from baton.data.columns import MISSING, Columns, is_blank, lookup
from baton.data.content import Content, read_content
from baton.data.rows import Notes, Row, report_lengths
from baton.data.sources import read_rows
from baton.data.templates import Encoder
from baton.errors import ConfigError, DataError
from baton.records import Prompt

_BATCH_ROWS = 512


ToolsFor = Callable[[Mapping[str, Any]], list[dict[str, Any]]]  # from a row's columns to schemas


@dataclass(frozen=True, slots=True)
class PromptSet:
    prompts: list[Prompt]
    dropped: int  # rows that were too long after templating


def load_prompts(
    source: DataSource,
    config: DataConfig,
    tokenizer: Any,
    max_tokens: int | None,
    key: str,
    tools_for: ToolsFor = lambda _: [],
) -> PromptSet:
    """Read, check and tokenise `source`, and drop prompts of more than `max_tokens` tokens.

    `key` is "data.train" or "data.val". `config.chat_template` is set on `tokenizer`, so that
    the exported model carries the template that it was trained under. A row without tools of its
    own shows those that `tools_for` gives.
    """
    notes = Notes()
    prompts: list[Prompt] = []
    too_long: list[tuple[int, str]] = []
    for prompt in _prompts(source, config, tokenizer, key, notes, tools_for):
        if max_tokens is None or len(prompt.token_ids) <= max_tokens:
            prompts.append(prompt)
        else:
            too_long.append((len(prompt.token_ids), prompt.origin))
    notes.warn(key, len(prompts) + len(too_long))
    fix = "Raise data.max_prompt_tokens to keep them."
    report_lengths(key, "prompts", len(prompts), too_long, max_tokens, fix)
    return PromptSet(prompts, len(too_long))


def _prompts(
    source: DataSource,
    config: DataConfig,
    tokenizer: Any,
    key: str,
    notes: Notes,
    tools_for: ToolsFor,
) -> Iterator[Prompt]:
    encoder = Encoder(config, tokenizer, notes)
    examples = enumerate(_examples(source, config, key, notes, tools_for))
    while batch := list(islice(examples, _BATCH_ROWS)):
        encoded = encoder.encode([content for _, (_, content, _) in batch])
        for (index, (row, content, answer)), ids in zip(batch, encoded, strict=True):
            if not ids:
                raise DataError(
                    f"{row.origin}: the prompt gives no tokens. Check the row, the tokenizer "
                    "and the chat template."
                )
            yield Prompt(
                index=index,
                origin=row.origin,
                content=content.prompt,
                token_ids=ids,
                answer=answer,
                source=source_of(row),
                columns=row.columns,
                tools=content.tools,
                system=content.system,
                template_kwargs=dict(content.template_kwargs),
                read=content.read,
                is_joined=content.is_joined,
            )


def _examples(
    source: DataSource, config: DataConfig, key: str, notes: Notes, tools_for: ToolsFor
) -> Iterator[tuple[Row, Content, Any]]:
    """Yield each row with its checked prompt and its answer."""
    columns = Columns(config)
    unanswered: list[Row] = []
    has_answers = False
    for row in read_rows(source, columns, key):
        content = read_content(row, columns, notes)
        try:
            content = content._replace(tools=content.tools or tools_for(row.columns) or None)
        except (ConfigError, DataError) as error:
            raise type(error)(f"{row.origin}: {error}") from None
        answer_key, answer = columns.answer(row)
        content = content._replace(read=columns.read(content.read, answer_key))
        has_answers |= answer is not MISSING
        if is_blank(answer) and content.reply:
            answer = content.reply
        if is_blank(answer):
            unanswered.append(row)
            answer = answer if isinstance(answer, str) else None
        yield row, content, answer
    if has_answers:
        for row in unanswered:
            notes.add(row.origin, "the answer is missing or empty. Fill it in if rewards need it.")
    elif config.answer_key and unanswered:
        raise columns.no_answer(unanswered[0])


def source_of(row: Row) -> str | None:
    label = lookup(row, "data_source")
    return None if is_blank(label) else str(label)
