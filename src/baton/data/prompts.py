"""Tokenised prompts from a data source, and the order in which training visits them."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_intdigest

from baton.chat import Content, Notes, Renderer
from baton.chat.turns import check_has_tokens
from baton.config import DataConfig, DataSource
from baton.data.columns import MISSING, Columns, Row, is_blank, source_of
from baton.data.content import read_content
from baton.data.images import RowImages
from baton.data.placing import note_unseen
from baton.errors import ConfigError, DataError
from baton.records import Draw, Images, Prompt, TokenIds, keyed
from baton.support.progress import counting

if TYPE_CHECKING:  # reading text needs no torch
    from baton.model.processor import Processor

_BATCH_ROWS = 512

ToolsFor = Callable[[Mapping[str, Any]], list[dict[str, Any]]]  # from a row's columns to schemas

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class PromptSet:
    """The prompts of `data.train` or `data.val`."""

    prompts: list[Prompt]
    dropped: int  # rows that were too long after templating


def load_prompts(
    source: DataSource,
    config: DataConfig,
    tokenizer: Any,
    max_tokens: int | None,
    key: str,
    tools_for: ToolsFor = lambda _: [],
    processor: "Processor | None" = None,
) -> PromptSet:
    """Read, check and tokenise `source`, and drop prompts of more than `max_tokens` tokens.

    `key` is "data.train" or "data.val". `config.chat_template` is set on `tokenizer`, so that
    the exported model carries the template that it was trained under. A row without tools of its
    own shows those that `tools_for` gives.
    """
    notes = Notes()
    prompts: list[Prompt] = []
    too_long: list[tuple[int, str]] = []
    renderer = Renderer(config, tokenizer, notes, processor)
    answered = _answered(source, config, key, notes, tools_for, processor)
    with counting(f"Reading {key}", answered) as each:
        rows = list(each)
    with counting(f"Tokenizing {key}", rows) as each:
        encoded = zip(each, _encoded(renderer, [content for _, content, _ in rows]), strict=True)
        for index, ((row, content, answer), (ids, images)) in enumerate(encoded):
            check_has_tokens(row.origin, keyed(ids, images))
            if max_tokens is not None and len(ids) > max_tokens:
                too_long.append((len(ids), row.origin))
                continue
            prompt = Prompt(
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
                images=images,
            )
            prompts.append(prompt)
    notes.warn(key, len(prompts) + len(too_long))
    fix = "Raise data.max_prompt_tokens to keep them."
    report_lengths(key, "prompts", len(prompts), too_long, max_tokens, fix)
    return PromptSet(prompts, len(too_long))


def _encoded(renderer: Renderer, contents: list[Content]) -> Iterator[tuple[TokenIds, Images]]:
    """Equal ids become one object, as each would take four times the memory of its place."""
    shared = dict[int, int]().setdefault
    for first in range(0, len(contents), _BATCH_ROWS):
        for ids, images in renderer.encode(contents[first : first + _BATCH_ROWS]):
            yield tuple(map(shared, ids, ids)), images


def _answered(
    source: DataSource,
    config: DataConfig,
    key: str,
    notes: Notes,
    tools_for: ToolsFor,
    processor: "Processor | None",
) -> Iterator[tuple[Row, Content, Any]]:
    """Yield each row with its checked prompt and its answer."""
    columns = Columns(config)
    unanswered: list[Row] = []
    has_answers = False
    for row in RowImages(config, columns, key).read(source):
        content = read_content(row, columns, notes)
        try:
            content = content._replace(tools=content.tools or tools_for(row.columns) or None)
        except (ConfigError, DataError) as error:
            raise type(error)(f"{row.origin}: {error}") from None
        answer_key, answer = columns.answer(row)
        content = content._replace(read=columns.read(content.read, answer_key))
        note_unseen(row, content, notes, processor)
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


def report_lengths(
    key: str, noun: str, kept: int, too_long: list[tuple[int, str]], limit: int | None, fix: str
) -> None:
    """Warn of the rows that were dropped, given as length and origin. None left is an error."""
    total, longer = kept + len(too_long), f"longer than {limit} tokens after templating"
    if not total:
        raise DataError(f"{key} has 0 rows. Give it at least one.")
    if not kept:
        raise DataError(
            f"{key}: all {total} {noun} are {longer}, and the shortest has {min(too_long)[0]}. "
            f"{fix}"
        )
    if too_long:
        log.warning(
            f"{key}: dropped {len(too_long)} of {total} {noun} that are {longer} (first: "
            f"{too_long[0][1]}; the longest has {max(too_long)[0]}). {fix}"
        )


def draws(
    prompts: Sequence[Prompt], start: int, count: int, *, seed: int, shuffle: bool
) -> list[Draw]:
    """The prompts at the positions that `visits` gives."""
    order = visits(len(prompts), start, count, seed=seed, shuffle=shuffle)
    return [Draw(prompts[index], epoch) for epoch, index in order]


def visits(
    size: int, start: int, count: int, *, seed: int, shuffle: bool
) -> Iterator[tuple[int, int]]:
    """The epoch and the row at positions `start` to `start + count` of an endless stream.

    The result depends on the arguments alone, so a position is all that a resumed run needs.
    """
    for position in range(start, start + count):
        epoch, offset = divmod(position, size)
        yield epoch, _permutation(size, seed, epoch)[offset] if shuffle else offset


@lru_cache(maxsize=4)
def _permutation(size: int, seed: int, epoch: int) -> tuple[int, ...]:
    # A hash is fixed by its specification, where a library's shuffle may change with its version.
    def rank(index: int) -> int:
        return xxh3_64_intdigest(b"%d:%d:%d" % (seed, epoch, index))

    return tuple(sorted(range(size), key=rank))
