"""Rows as conversations with the loss on their assistant turns, and the reading of SFT data."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from xxhash import xxh3_64_intdigest

from baton.chat.images import ImageMarks
from baton.chat.messages import Content, Notes, as_messages, images_of, is_trained, text_of
from baton.chat.renderer import Renderer
from baton.chat.turns import TurnIds, TurnTokenizer
from baton.choices import ReferenceReader, choices_in, shown_options
from baton.config import DataConfig, DataSource
from baton.data.columns import (
    CHAT_KEYS,
    CONVERSATION_KEYS,
    MISSING,
    REPLY_KEYS,
    Columns,
    Row,
    folded,
    is_blank,
    lookup,
    source_of,
    unread_columns,
)
from baton.data.content import read_messages, read_whole, refuse_clips, unpack_reply
from baton.data.images import RowImages
from baton.data.layouts import with_text
from baton.data.placing import note_unseen, with_images
from baton.data.prompts import report_lengths
from baton.errors import DataError
from baton.images import ImageRef
from baton.records import Images, Message, Rollout, TokenIds, keyed, moved
from baton.support.progress import counting

if TYPE_CHECKING:  # reading text needs no torch
    from baton.model.processor import Processor

_WRITTEN_KEYS = ("completion", "response", "chosen", "output")  # as the model is to write them
# Beside these, `text` is as likely to be a prompt as a text to learn.
_LIKELY_REPLY_KEYS = ("code", "summary", "target", "translation", "highlights")


class _Sequence(NamedTuple):
    """A sequence to train on, in five bytes a token, where an `Example` takes about fifty."""

    ids: "array[int]"
    mask: bytearray  # for the ids after the first prompt
    images: Images = ()

    @property
    def keyed_ids(self) -> TokenIds:
        return keyed(tuple(self.ids), self.images)


@dataclass(frozen=True, slots=True)
class Conversation:
    """A tokenised row: one version for SFT, or a chosen and a rejected one for DPO.

    A version has several sequences if the template rewrites earlier turns.
    """

    origin: str
    source: str | None  # the row's `data_source`
    digest: int  # of its text: a template may print the date, so the ids can change
    versions: Sequence[Sequence[_Sequence]]
    unread: tuple[str, ...] = ()  # its columns that nothing reads
    is_joined: bool = False  # whether more than the columns of its prompt and reply shape it

    @property
    def sequences(self) -> list[_Sequence]:
        return [sequence for version in self.versions for sequence in version]

    @property
    def images(self) -> Images:
        return tuple(span for sequence in self.sequences for span in sequence.images)

    @property
    def length(self) -> int:
        return max(len(sequence.ids) for sequence in self.sequences)

    @property
    def loss_tokens(self) -> int:
        return sum(sequence.mask.count(1) for sequence in self.sequences)

    def rollouts(self) -> list[Rollout]:
        """Its versions as a session takes them. Each later sequence is a restart."""
        return [_rollout(self.origin, version) for version in self.versions]


def _rollout(origin: str, sequences: Sequence[_Sequence]) -> Rollout:
    (first, mask, spans), *others = sequences
    ids, masks, restarts, start = first[-len(mask) :], bytearray(mask), [], len(first) - len(mask)
    shown = tuple(span for span in spans if span.start < start)
    images = moved(spans[len(shown) :], -start)
    for more, own, spans in others:
        restarts.append(len(ids))
        images += moved(spans, len(ids))
        ids, masks = ids + more, masks + bytes(len(more) - len(own)) + own
    rollout = Rollout.from_tokens(first[:start], ids, masks)
    prompt = replace(rollout.prompt, origin=origin, images=shown)
    return replace(rollout, prompt=prompt, restarts=tuple(restarts), images=images)


class RowCollector:
    """Tokenises rows, and keeps those of up to `max_tokens` tokens."""

    def __init__(self, max_tokens: int | None, marks: ImageMarks) -> None:
        self._max_tokens, self._marks = max_tokens, marks
        self._kept: list[Conversation] = []
        self._too_long: list[tuple[int, str]] = []

    def add(self, row: Row, contents: Sequence[Content], tokenizer: TurnTokenizer) -> None:
        """`contents` are the row's versions."""
        versions, digest, first = [], 0, contents[0]
        for content in contents:
            turns = []
            for turn in tokenizer.last_first(content):
                if self._max_tokens and (length := sum(map(len, turn))) > self._max_tokens:
                    self._too_long.append((length, row.origin))
                    return
                turns.append(turn)
            images = images_of(*as_messages(content.prompt))
            versions.append([self._placed(*each, images) for each in _sequences(turns[::-1])])
            digest = digest << 64 | _digest(content)
        unread = tuple(unread_columns(row.columns, first.read))
        is_joined = bool(first.is_joined or first.system or first.template_kwargs)
        label = source_of(row)
        self._kept.append(Conversation(row.origin, label, digest, versions, unread, is_joined))

    def _placed(self, keys: list[int], mask: bytearray, images: list[ImageRef]) -> _Sequence:
        ids, spans = self._marks.placed(keys, images)
        return _Sequence(array("I", ids), mask, spans)

    def result(self, key: str, all_skipped: str | None) -> tuple[list[Conversation], int]:
        """The rows, and how many were too long. `all_skipped` is the error if none was added."""
        if all_skipped and not (self._kept or self._too_long):
            raise DataError(f"{key}: {all_skipped}")
        fix = "Raise data.max_row_tokens, up to the model's context, or shorten them."
        report_lengths(key, "rows", len(self._kept), self._too_long, self._max_tokens, fix)
        return self._kept, len(self._too_long)


def load_conversations(
    source: DataSource,
    config: DataConfig,
    tokenizer: Any,
    stop_ids: frozenset[int],
    max_tokens: int | None,
    key: str,
    processor: "Processor | None" = None,
) -> tuple[list[Conversation], int]:
    """The rows of up to `max_tokens` tokens, and the number of longer ones, which are dropped."""
    notes, columns = Notes(), Columns(config, CONVERSATION_KEYS, REPLY_KEYS)
    renderer = Renderer(config, tokenizer, notes, processor)
    turn_tokenizer = TurnTokenizer(renderer, stop_ids)
    collector = RowCollector(max_tokens, renderer.marks)
    with counting(f"Reading {key}", RowImages(config, columns, key).read(source)) as each:
        rows = list(each)
    replies = _ReplyFinder(rows, columns, notes)
    with counting(f"Tokenizing {key}", rows) as each:
        for row in each:
            if (content := replies.read(row)) is None:
                continue
            is_text = renderer.is_raw and isinstance(content.prompt, str)
            note_unseen(row, content := with_images(row, content), notes, processor)
            if content.prompt and not is_text:
                content = _as_chat(content, notes)
            collector.add(row, [content], turn_tokenizer)
    notes.warn(key, len(rows))
    skipped = f"all {len(rows)} rows are marked label: false, or have no text."
    return collector.result(key, skipped if rows else None)


def _digest(content: Content) -> int:
    flags = [] if isinstance(content.prompt, str) else content.prompt
    # A flag other than `weight` takes these turns out of the loss.
    masked = [
        m for m in flags if m["role"] == "assistant" and m.get("weight") != 0 and not is_trained(m)
    ]
    more = [each for each in (content.system, dict(content.template_kwargs), masked) if each]
    text = json.dumps([*content[1:4], *more], default=_stand_in)
    return xxh3_64_intdigest(text.encode())


def _stand_in(value: Any) -> str:
    return value.digest if isinstance(value, ImageRef) else type(value).__name__


def _sequences(turns: Sequence[TurnIds]) -> list[tuple[list[int], bytearray]]:
    """A turn joins the sequence before it only if its prompt begins with exactly those ids."""
    sequences: list[tuple[list[int], bytearray]] = []
    for prompt_ids, reply_ids in turns:
        prompt = list(prompt_ids)
        if not sequences or prompt[: len(sequences[-1][0])] != sequences[-1][0]:
            sequences.append((prompt, bytearray()))
        ids, mask = sequences[-1]
        between = prompt[len(ids) :]
        mask.extend(bytes(len(between)) + b"\1" * len(reply_ids))
        ids.extend([*between, *reply_ids])
    return sequences


class _ReplyFinder:
    """Finds what a row teaches: its prompt, and the reply to learn."""

    def __init__(self, rows: Sequence[Row], columns: Columns, notes: Notes) -> None:
        self._columns, self._notes = columns, notes
        # 0 marks a bad completion as false does, unless it is the class that those all name.
        zeros = [cells.get("completion") for cells in map(folded, rows) if _label(cells) == "0"]
        self._is_zero_bad = len(set(map(str, zeros))) > 1 or len(zeros) == 1
        answers = ((row, columns.answer(row)[1]) for row in rows)
        self._references = ReferenceReader(
            (tuple(row.columns), answer, choices.options)
            for row, answer in answers
            if (choices := choices_in(row.columns, answer))
        )

    def read(self, row: Row) -> Content | None:
        """A prompt with its reply, or messages that hold theirs. None is a row to skip.

        Plain text is a reply to an empty prompt.
        """
        columns = self._columns
        cells, keys = folded(row), dict.fromkeys(columns.answer_keys_of(row))
        names = [name for name in keys if not is_blank(lookup(row, name))]
        label, flags = _label(cells), ["true", "false"]
        flags += ["1", "0"] if self._is_zero_bad and names[:1] == ["completion"] else []
        is_class = bool(names) and _plain(lookup(row, names[0])) == label
        is_flag = label in flags and not is_class
        if is_flag and label in ("false", "0"):
            self._notes.add(row.origin, "the label is false, so the row is not trained on.")
            return None
        content, name = self._with_reply(row, names)
        read = {"label", "kto_tag"} if is_flag else set()
        return content and content._replace(read=columns.read(content.read | read, name))

    def _with_reply(self, row: Row, names: list[str]) -> tuple[Content | None, str]:
        """Also the key of the reply's column. `names` are those that it may have."""
        columns, notes = self._columns, self._notes
        # Rows of both forms in one table leave each other's columns empty.
        keys = columns.prompt_keys
        if not names and len(keys) > 1:  # so `prompt` can only repeat a conversation's first turn
            chats = [key for key in CHAT_KEYS if isinstance(lookup(row, key), list)]
            keys = (keys[0], *chats, *keys)
        filled = ((key, v) for key in keys if not is_blank(v := lookup(row, key)))
        key, value = (not columns.template and next(filled, None)) or columns.prompt(row)
        names = [name for name in names if name != key]
        if key == "text" and isinstance(value, str | None) and columns.answer(row)[1] is MISSING:
            if columns.answer_keys != REPLY_KEYS:
                raise columns.no_answer(row)
            others = [name for name in _LIKELY_REPLY_KEYS if lookup(row, name) is not MISSING]
            if others and len(keys) > 1:
                raise DataError(
                    f"{row.origin}: text could be a prompt for {others[0]}, or a text to learn by "
                    f"itself. Set data.answer_key={others[0]} for the first, or "
                    "data.prompt_key=text for the second."
                )
            return self._plain_text(row, value or ""), ""
        content = read_whole(row, columns, key, value, notes)
        prompt = content.prompt
        if key != "prompt" and not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
            return content, ""
        if not names:
            if columns.answer_keys != REPLY_KEYS and columns.answer(row)[1] is MISSING:
                raise columns.no_answer(row)
            if isinstance(prompt, str):
                raise _no_reply(row.origin)
            return content, ""
        if len(names) > 1:
            taken = f"the reply is taken from {names[0]}, not {names[1]}"
            notes.add(row.origin, f"{taken}. Set data.answer_key to choose.")
        return self._joined(row, content, names[0], value), names[0]

    def _plain_text(self, row: Row, text: str) -> Content | None:
        refuse_clips(row, row.columns)
        if row.images:
            raise DataError(
                f"{row.origin}: the row has an image and a text, but no prompt. Set "
                "data.answer_key=text, and data.prompt_template to one like "
                f"'{{{{ {row.image_column} }}}}Describe it.'"
            )
        if is_blank(text):
            self._notes.add(row.origin, "the text is empty, so the row is skipped.")
            return None
        return Content(row.origin, "", None, text, read=frozenset({"text"}))

    def _joined(self, row: Row, content: Content, name: str, asked: Any) -> Content:
        """`asked` is the prompt's column as the row has it."""
        prompt, reply = content.prompt, lookup(row, name)
        is_chosen = name == "chosen"
        if is_chosen or not (isinstance(prompt, str) and isinstance(reply, str)):
            reply = unpack_reply(row, name, reply)  # otherwise it is text, even if JSON
        if isinstance(reply, dict) and reply.keys() & {"role", "from"}:
            reply = [reply]
        if isinstance(reply, list | tuple):
            messages = read_messages(row, reply, content.tools, self._notes)
            return content._replace(prompt=continued(row, as_messages(prompt), messages, asked))
        if not isinstance(reply, str | int | float | Decimal):
            raise DataError(
                f"{row.origin}: {name} holds a {type(reply).__name__}, but a reply is text or a "
                "list of messages. Correct the row, or set data.answer_key to another column."
            )
        text, rejected = str(reply), lookup(row, "rejected")
        if is_chosen and isinstance(asked, str) and text.startswith(asked) and text != asked:
            # "Hi! How can I help?" does not repeat the prompt "Hi".
            is_shared = not isinstance(rejected, str) or rejected.startswith(asked)
            is_apart = " " in asked or text[len(asked)].isspace() or rejected is not MISSING
            if is_shared and is_apart:
                text = text.removeprefix(asked)
        is_index = name not in _WRITTEN_KEYS and not self._columns.template
        return content._replace(reply=(is_index and self._named_option(row, prompt, reply)) or text)

    def _named_option(self, row: Row, prompt: str | list[Message], reply: Any) -> str | None:
        """An index means nothing to the model, which sees the options under labels."""
        if not (str(reply).removesuffix(".0").isdecimal() and choices_in(row.columns, reply)):
            return None
        options = shown_options(prompt, row.columns, reply)
        try:
            return self._references.label(tuple(row.columns), reply, options)
        except DataError as error:
            raise DataError(f"{row.origin}: {error}") from None


def _as_chat(content: Content, notes: Notes) -> Content:
    origin, messages = content.origin, as_messages(content.prompt)
    if content.reply is not None:
        messages = with_reply(messages, content.reply)
    if messages[0]["role"] == "assistant":
        messages[0] = messages[0] | {"weight": 0}
        notes.add(
            origin, "the first turn is the assistant's, and is context, as nothing prompts it."
        )
    trained = list(filter(is_trained, messages))
    if not trained:
        raise _no_reply(origin)
    if not all(text_of(m).strip() or m.get("tool_calls") for m in trained):
        raise DataError(f"{origin}: an assistant turn is empty. Fill it in or remove it.")
    if any(m["role"] == "user" and not (text_of(m).strip() or images_of(m)) for m in messages):
        notes.add(origin, "a user's turn is empty. Fill it in, unless that is meant.")
    if messages[-1]["role"] != "assistant":
        notes.add(origin, "messages follow the last assistant turn, and are left out.")
    return content._replace(prompt=messages, reply=None)


def with_reply(messages: list[Message], reply: str) -> list[Message]:
    """The messages and the assistant's reply, which continues any turn of its own at their end."""
    if messages[-1]["role"] != "assistant":
        return [*messages, {"role": "assistant", "content": reply}]
    return [*messages[:-1], with_text(messages[-1], reply)]


def continued(row: Row, prompt: list[Message], reply: list[Message], asked: Any) -> list[Message]:
    """The prompt once, also where the reply's messages begin with it, as preference sets' do."""
    chat = _continued(prompt, reply, asked)
    if {*images_of(*prompt, *reply)} - {None, *images_of(*chat)}:
        raise DataError(
            f"{row.origin}: the answer's messages repeat the prompt, but with other images. Give "
            "both the same, or keep only the assistant's turns in the answer."
        )
    return chat


def _continued(prompt: list[Message], reply: list[Message], asked: Any) -> list[Message]:
    ours, theirs = ([(m["role"], text_of(m).strip()) for m in each] for each in (prompt, reply))
    if not reply or (reply[0]["role"] == "assistant" and theirs[: len(ours)] != ours):
        return prompt + reply
    # The prompt may be only the last question of a longer conversation, or lack its system message.
    for start in range(len(theirs)):
        if theirs[start : (end := start + len(ours))] == ours:
            both = zip(prompt, reply[start:end], strict=True)
            fuller = (p if images_of(p) and not any(images_of(r)) else r for p, r in both)
            return [*reply[:start], *fuller, *reply[end:]]
    if isinstance(asked, str) and (own := ("user", asked.strip())) in theirs:
        place = theirs.index(own)  # the rest of the row's task has been added to it
        return [*reply[:place], *prompt, *reply[place + 1 :]]
    repeated = next((n for n in range(len(ours), 0, -1) if ours[-n:] == theirs[:n]), 0)
    return prompt + reply[repeated:]


def _label(cells: dict[str, Any]) -> str:
    return _plain(cells.get("kto_tag", cells.get("label")))


def _plain(value: Any) -> str:
    return str(value).strip().lower()


def _no_reply(origin: str) -> DataError:
    return DataError(
        f"{origin}: the row has no assistant turn to learn from. Add one to its messages, or a "
        f"reply in one of the columns {', '.join(REPLY_KEYS)}, or set data.answer_key to the "
        "column that has it."
    )
