"""Finds what a row of `baton sft` teaches: its prompt, and the reply to learn."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from baton.choices import References, choices_in, shown_options
from baton.data.columns import MISSING, REPLY_KEYS, Columns, is_blank, lookup
from baton.data.content import Content, read_messages, read_whole, unpack
from baton.data.messages import is_trained, refuse_media
from baton.data.rows import Notes, Row
from baton.errors import DataError
from baton.records import Message


class Targets:
    def __init__(self, rows: Sequence[Row], columns: Columns, notes: Notes) -> None:
        self._columns, self._notes = columns, notes
        answers = ((row, columns.answer(row)[1]) for row in rows)
        self._references = References(
            (tuple(row.columns), answer, choices.options)
            for row, answer in answers
            if (choices := choices_in(row.columns, answer))
        )

    def read(self, row: Row) -> Content | None:
        """A prompt with its reply, or messages that hold theirs. None is a row to skip.

        Plain text is a reply to an empty prompt.
        """
        columns = self._columns
        keys = dict.fromkeys(columns.answer_keys_of(row))
        names = [name for name in keys if not is_blank(lookup(row, name))]
        label = str(lookup(row, "label")).strip().lower()
        is_flag = label in ("true", "false") and "label" not in names[:1]
        if is_flag and label == "false":
            self._notes.add(row.origin, "the label is false, so the row is not trained on.")
            return None
        content, name = self._with_reply(row, names)
        return content and content._replace(
            read=columns.read(content.read | ({"label"} if is_flag else set()), name)
        )

    def _with_reply(self, row: Row, names: list[str]) -> tuple[Content | None, str]:
        """Also the key of the reply's column. `names` are those that it may have."""
        columns, notes = self._columns, self._notes
        # Rows of both forms in one table leave each other's columns empty.
        filled = ((key, v) for key in columns.prompt_keys if not is_blank(v := lookup(row, key)))
        key, value = (not columns.template and next(filled, None)) or columns.prompt(row)
        names = [name for name in names if name != key]
        if key == "text" and isinstance(value, str | None) and columns.answer(row)[1] is MISSING:
            if columns.answer_keys != REPLY_KEYS:
                raise columns.no_answer(row)
            return self._plain_text(row, value or ""), ""
        content = read_whole(row, key, value, notes)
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
        if isinstance(reply, bool) or not isinstance(reply, str | int | float | Decimal):
            raise DataError(
                f"{row.origin}: {name} holds a {type(reply).__name__}, but a reply is text or a "
                "list of messages. Correct the row, or set data.answer_key to another column."
            )
        if is_chosen and isinstance(asked, str) and str(reply).startswith(asked):
            reply = str(reply).removeprefix(asked) or reply
        return content._replace(reply=self._named_option(row, prompt, reply) or str(reply))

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
    if isinstance(asked, str) and theirs[0] == ("user", asked.strip()):
        return prompt + reply[1:]  # to which the rest of the row's task has been added
    repeated = next((n for n in range(len(ours), 0, -1) if ours[-n:] == theirs[:n]), 0)
    return prompt + reply[repeated:]


def _messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def _no_reply(origin: str) -> DataError:
    return DataError(
        f"{origin}: the row has no assistant turn to learn from. Add one to its messages, or a "
        f"reply in one of the columns {', '.join(REPLY_KEYS)}, or set data.answer_key to the "
        "column that has it."
    )
