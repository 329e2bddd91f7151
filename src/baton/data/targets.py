"""Finds what a row of `baton sft` teaches: its prompt, and the reply to learn."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from baton.choices import ReferenceReader, choices_in, shown_options
from baton.data.columns import CHAT_KEYS, MISSING, REPLY_KEYS, Columns, folded, is_blank, lookup
from baton.data.content import Content, read_messages, read_whole, unpack
from baton.data.messages import is_trained, refuse_media
from baton.data.rows import Notes, Row
from baton.errors import DataError
from baton.records import Message

_WRITTEN_KEYS = ("completion", "response", "chosen", "output")  # as the model is to write them
# Beside these, `text` is as likely to be a prompt as a text to learn.
_LIKELY_REPLY_KEYS = ("code", "summary", "target", "translation", "highlights")


class Targets:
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
            keys = (
                keys[0],
                *(key for key in CHAT_KEYS if isinstance(lookup(row, key), list)),
                *keys,
            )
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
            notes.add(
                row.origin,
                f"the reply is taken from {names[0]}, not {names[1]}. Set data.answer_key to "
                "choose.",
            )
        return self._joined(row, content, names[0], value), names[0]

    def _plain_text(self, row: Row, text: str) -> Content | None:
        refuse_media(row, row.columns)
        if is_blank(text):
            self._notes.add(row.origin, "the text is empty, so the row is skipped.")
            return None
        return Content(row.origin, "", None, text, read=frozenset({"text"}))

    def _joined(self, row: Row, content: Content, name: str, asked: Any) -> Content:
        """`asked` is the prompt's column as the row has it."""
        prompt, reply = content.prompt, lookup(row, name)
        is_chosen = name == "chosen"
        if is_chosen or not (isinstance(prompt, str) and isinstance(reply, str)):
            reply = unpack(row, name, reply)  # otherwise it is text, even if JSON
        if isinstance(reply, dict) and reply.keys() & {"role", "from"}:
            reply = [reply]
        if isinstance(reply, list | tuple):
            messages = read_messages(row, reply, content.tools, self._notes)
            return content._replace(prompt=_continued(_messages(prompt), messages, asked))
        if not isinstance(reply, str | int | float | Decimal):
            raise DataError(
                f"{row.origin}: {name} holds a {type(reply).__name__}, but a reply is text or a "
                "list of messages. Correct the row, or set data.answer_key to another column."
            )
        text, rejected = str(reply), lookup(row, "rejected")
        if is_chosen and isinstance(asked, str) and text.startswith(asked) and text != asked:
            # "Hi! How can I help?" does not repeat the prompt "Hi".
            is_shared = not isinstance(rejected, str) or rejected.startswith(asked)
            if is_shared and (
                " " in asked or text[len(asked)].isspace() or rejected is not MISSING
            ):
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


def as_chat(content: Content, notes: Notes) -> Content:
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
    trained = list(filter(is_trained, messages))
    if not trained:
        raise _no_reply(origin)
    if not all(m.get("content", "").strip() or m.get("tool_calls") for m in trained):
        raise DataError(f"{origin}: an assistant turn is empty. Fill it in or remove it.")
    if any(m["role"] == "user" and not m.get("content", "").strip() for m in messages):
        notes.add(origin, "a user's turn is empty. Fill it in, unless that is meant.")
    if messages[-1]["role"] != "assistant":
        notes.add(origin, "messages follow the last assistant turn, and are left out.")
    return content._replace(prompt=messages, reply=None)


def _continued(prompt: list[Message], reply: list[Message], asked: Any) -> list[Message]:
    """The prompt once, also where the reply's messages begin with it, as preference sets' do."""
    ours, theirs = (
        [(m["role"], m.get("content", "").strip()) for m in each] for each in (prompt, reply)
    )
    if not reply or (reply[0]["role"] == "assistant" and theirs[: len(ours)] != ours):
        return prompt + reply
    # The prompt may be only the last question of a longer conversation, or lack its system message.
    if any(theirs[start : start + len(ours)] == ours for start in range(len(theirs))):
        return reply
    if isinstance(asked, str) and (own := ("user", asked.strip())) in theirs:
        place = theirs.index(own)  # the rest of the row's task has been added to it
        return [*reply[:place], *prompt, *reply[place + 1 :]]
    repeated = next((n for n in range(len(ours), 0, -1) if ours[-n:] == theirs[:n]), 0)
    return prompt + reply[repeated:]


def _label(cells: dict[str, Any]) -> str:
    return _plain(cells.get("kto_tag", cells.get("label")))


def _plain(value: Any) -> str:
    return str(value).strip().lower()


def _messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def _no_reply(origin: str) -> DataError:
    return DataError(
        f"{origin}: the row has no assistant turn to learn from. Add one to its messages, or a "
        f"reply in one of the columns {', '.join(REPLY_KEYS)}, or set data.answer_key to the "
        "column that has it."
    )
