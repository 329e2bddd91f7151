"""The renderer: prompts as text and token ids, under the chat template or as raw text."""

import inspect
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, lru_cache, partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from baton.chat import harmony
from baton.chat.images import ImageMarks, Placed
from baton.chat.messages import (
    Content,
    Notes,
    as_messages,
    calls_of,
    check_calls_shown,
    images_of,
    in_every_spelling,
    parts_of,
    respelt_calls,
    text_of,
)
from baton.config import DataConfig
from baton.errors import ConfigError, DataError, suggestion
from baton.reasoning import THOUGHTS, leading_mark
from baton.records import Message, TokenIds
from baton.support.template_date import CLOCK, DEFAULT_DATE, at_date
from baton.support.text import decode_text

if TYPE_CHECKING:  # reading text needs no torch
    from baton.model.processor import Processor

# Marks stand for texts in a trial conversation, and survive any trimming and escaping.
REPLY_MARK, PROBE_MARK = "qzreplyqz", "qzprobeqz"
_NAME, _KEY, _USER, _SYSTEM = "qznameqz", "qzkeyqz", "userprobe", "systemprobe"
_DATE = "current_date"  # the variable that sets a template's clock

# Without `verbose`, the tokenizer warns of long prompts, which are dropped and counted anyway.
_IDS_ONLY = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True)
_SWITCHES |= dict.fromkeys(("false", "no", "off", "0"), False)

log = logging.getLogger(__name__)


class Renderer:
    """Applies the chat template and the tokenizer, for the length filter, training and validation.

    `config.chat_template` is set on `tokenizer`, so that the exported model carries the template
    that it was trained under. `is_checked` says that the settings have been remarked on already.
    """

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Any,
        notes: Notes,
        processor: "Processor | None" = None,
        *,
        is_checked: bool = False,
    ) -> None:
        self._config, self.tokenizer, self.notes = config, tokenizer, notes
        self.marks = ImageMarks(processor)
        if config.chat_template:
            tokenizer.chat_template = load_jinja(config.chat_template, "data.chat_template")
        self.is_raw = config.raw_text or not tokenizer.chat_template
        self.has_channels = not self.is_raw and harmony.has_channels(tokenizer)
        # Only the leading special ids are wanted: a closing EOS would end the text.
        probe = tokenizer("a", return_special_tokens_mask=True)
        self._raw_start = probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]
        self._switches: dict[tuple[str, Any], Any] = {}
        # The templates of some vision-language models read every content as a list of parts.
        self._wants_parts = False
        if not self.is_raw and _USER not in (self._trial() or "").lower():
            self._wants_parts = True
            self._wants_parts = _USER in (self._trial() or "").lower()
        if is_checked:
            return
        if self.is_raw:
            self._report_raw_text()
        else:
            self._check_template_kwargs()
            self._check_shown()

    def encode(self, batch: Sequence[Content]) -> list[Placed]:
        """The ids from which the model answers each prompt."""
        encoded = self.tokenize([self.prompt_text(each) for each in batch])
        return [
            self.marks.placed(ids, images_of(*as_messages(each.prompt)))
            for ids, each in zip(encoded, batch, strict=True)
        ]

    def prompt_text(self, content: Content) -> str:
        """A prompt's text. A last turn of the assistant's stays open."""
        if self.is_raw:
            return self._raw_text(content)
        chat = self.prepared_chat(content)
        text = self.render(
            content, chat, opens_turn=True, continues=chat[-1]["role"] == "assistant"
        )
        check_calls_shown(content.origin, chat, text)
        return text

    def tokenize(self, texts: list[str], *, as_raw: bool = False) -> list[TokenIds]:
        """The ids of whole texts. `as_raw` is for those that no template has printed."""
        start = self._raw_start if self.is_raw or as_raw else []
        # Text that spells out BOS would otherwise repeat the tokenizer's or the template's.
        doubled = [self.tokenizer.bos_token_id] * 2
        encoded = (start + ids for ids in self.bare_ids(texts))
        return [tuple(ids[1:] if ids[:2] == doubled else ids) for ids in encoded]

    def bare_ids(self, texts: list[str]) -> list[list[int]]:
        """The ids of texts, with no special token added. An image's tokens are its key."""
        encode = partial(self.tokenizer, add_special_tokens=False, **_IDS_ONLY)
        return self.marks.encode(texts, lambda plain: encode(plain)["input_ids"])

    def ids_after(self, lead: str, text: str) -> TokenIds | None:
        """The ids of `text` after `lead`, or None if a token spans both.

        On its own, a text would get the space that some tokenizers put before one.
        """
        own, whole = self.bare_ids([lead, lead + text])
        return tuple(whole[len(own) :]) if whole[: len(own)] == own else None

    def chat(self, content: Content) -> list[Message]:
        """The prompt's messages, with the system message of its row or of the config."""
        first, *rest = chat = as_messages(content.prompt)
        has_own = first["role"] in ("system", "developer")
        system = self._system(content, has_own)
        if content.system if has_own else system and not self.shows_system:
            return [_prefixed(f"{system}\n\n", first), *rest]
        return chat if has_own or not system else [{"role": "system", "content": system}, *chat]

    def prepared_chat(self, content: Content) -> list[Message]:
        """The same as the template is to get them."""
        if content.tools and "tools" not in self._template_names(content.tools):
            self.notes.add(
                content.origin,
                "tools have no effect, because the chat template does not read them. Set "
                "data.chat_template to one that does.",
            )
        return self.readable(content, self.chat(content))

    def readable(self, content: Content, chat: list[Message]) -> list[Message]:
        """`chat` with its reasoning and its calls as the template reads them."""
        chat = list(map(in_every_spelling, chat))
        if self.has_channels:
            chat = [harmony.for_template(content.origin, harmony.in_fields(m)) for m in chat]
        return self._with_readable_calls(content, chat)

    def _with_readable_calls(self, content: Content, chat: list[Message]) -> list[Message]:
        """`chat` with its calls in the first spelling that the template prints well.

        Arguments may be a mapping or JSON text, and the content beside them empty or null.
        """
        if not calls_of(*chat):
            return chat
        probe, printed = deepcopy(chat), []
        for call in calls_of(*probe):
            call |= {"name": _NAME, "arguments": {_KEY: "1"}}  # the real name is in a schema too
        for spelling in product((True, False), ("", None)):
            with suppress(DataError):  # if all fail, the first fails again for the caller
                text = self.render(content, [respelt_calls(each, *spelling) for each in probe])
                # As Python's notation, or as JSON that is encoded twice.
                is_garbled = f"{{'{_KEY}'" in text or f'\\"{_KEY}' in text
                if _NAME in text and _KEY in text and not is_garbled:
                    break
                printed += [spelling] if _NAME in text else []
        else:
            spelling = printed[0] if printed else (True, "")
        return [respelt_calls(message, *spelling) for message in chat]

    def render(
        self,
        content: Content,
        chat: list[Message],
        opens_turn: bool = False,
        continues: bool = False,
    ) -> str:
        """The text of `chat`, which is a part of `content`, under the template.

        `opens_turn` asks for the assistant's turn, which is the last message if that `continues`.
        """
        if continues and (mark := leading_mark(prefill := text_of(chat[-1]))):
            # Templates take a turn's thought for a finished one, and close, move or drop it.
            return (
                _without_thought(self.render(content, chat[:-1], opens_turn=True), mark) + prefill
            )
        if images_of(*chat):
            render = partial(self.render, content, opens_turn=opens_turn, continues=continues)
            return self.marks.render(content.origin, chat, render)
        if reserved := [name for name in content.template_kwargs if name in self._reserved]:
            raise DataError(
                f"{content.origin}: chat_template_kwargs has {reserved[0]}, which baton sets "
                "itself. Remove it."
            )
        tools = {"tools": content.tools} if content.tools else {}
        variables = self.variables(content.template_kwargs) | tools
        template = self._dated_template(variables, content.origin)
        try:
            return self.tokenizer.apply_chat_template(
                self._in_parts(chat),
                add_generation_prompt=opens_turn and not continues,
                continue_final_message=continues,
                tokenize=False,
                chat_template=template,
                **variables,
            )
        except Exception as error:
            raise _template_failure(content.origin, error) from error

    def text_after(
        self, mark: str, content: Content, chat: list[Message], **how: bool
    ) -> str | None:
        """Probe the template: what it prints after `mark`, or None if it leaves that out.

        A template may rewrite a turn once another follows, as by dropping its reasoning. So the
        text between two turns is found by rendering a stand-in that holds a mark.
        """
        _, found, text = self.render(content, chat, **how).rpartition(mark)
        return text if found else None

    def variables(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """`data.template_kwargs` under a row's `own`, with words for yes and no as booleans."""
        given = self._config.template_kwargs | dict(own)
        return {name: self._as_switch(name, value) for name, value in given.items()}

    def plain(self, origin: str, chat: Sequence[Message]) -> str:
        """The messages' texts and images, one after the other, without a template."""
        if not images_of(*chat):
            return "".join(map(text_of, chat))
        return self.marks.render(origin, list(chat), lambda each: "".join(map(text_of, each)))

    def _in_parts(self, chat: list[Message]) -> list[Message]:
        return [m | {"content": parts_of(m)} for m in chat] if self._wants_parts else chat

    def _dated_template(self, variables: Mapping[str, Any], origin: str) -> str:
        template = self.tokenizer.get_chat_template(tools=variables.get("tools"))
        with suppress(ValueError):
            return at_date(template, str(variables.get(_DATE, DEFAULT_DATE)))
        if _DATE in _names_in(template):  # it prints the variable as it is
            return at_date(template)
        raise DataError(
            f"{origin}: the chat template's variable {_DATE} is {variables[_DATE]!r:.60}, which is "
            f"no date. Write it like {DEFAULT_DATE}."
        )

    def _as_switch(self, name: str, value: Any) -> Any:
        """Jinja takes "no" for true. It stays text only where the template reads it as a word."""
        if type(value) not in (str, int) or (word := str(value).strip().lower()) not in _SWITCHES:
            return value
        if (name, value) not in self._switches:
            other = PROBE_MARK if isinstance(value, str) else 7919
            is_read = self._trial(**{name: value}) != self._trial(**{name: other})
            self._switches[name, value] = value if is_read else _SWITCHES[word]
        return self._switches[name, value]

    def _raw_text(self, content: Content) -> str:
        origin, prompt, tools = content[:3]
        if not isinstance(prompt, str) and len(prompt) == 1 and images_of(*prompt):
            prompt = self.plain(origin, prompt)
        if not isinstance(prompt, str):
            cause, fix = "the tokenizer has none", "Set data.chat_template to a Jinja file"
            if self._config.raw_text:
                cause, fix = "data.raw_text is true", "Set data.raw_text=false"
            raise DataError(
                f"{origin}: a list of messages needs a chat template, but {cause}. {fix}, "
                "or give prompts as strings."
            )
        if tools:
            self.notes.add(origin, "tools have no effect, because prompts are raw text.")
        system = self._system(content)
        return f"{system}\n\n{prompt}" if system else prompt

    def _system(self, content: Content, has_own: bool = False) -> str | None:
        if (has_own or content.system) and self._config.system_prompt:
            note = "the row's own system message is used, not data.system_prompt."
            self.notes.add(content.origin, note)
        return content.system or self._config.system_prompt

    @cached_property
    def shows_system(self) -> bool:
        if self.is_raw:
            return True
        text = self._trial(True)  # one that fails on any trial may only need a row's variables
        return self._trial() is None if text is None else _SYSTEM in text.lower()

    @cached_property
    def _reserved(self) -> set[str]:
        """These would reach the tokenizer instead of the template, and could truncate or pad."""
        names = {*inspect.signature(self.tokenizer.apply_chat_template).parameters, "messages"}
        return names - {"tools", "documents"}

    def _trial(self, with_system: bool = False, /, **variables: Any) -> str | None:
        """A trial conversation's text, or None where the template fails on it."""
        chat = [{"role": "system", "content": _SYSTEM}] if with_system else []
        try:
            return self.tokenizer.apply_chat_template(
                self._in_parts([*chat, {"role": "user", "content": _USER}]),
                tokenize=False,
                add_generation_prompt=True,
                **self._config.template_kwargs | variables,
            )
        except Exception:  # a template is a program, and may raise anything
            return None

    def _report_raw_text(self) -> None:
        if not self._config.raw_text:
            log.info("The tokenizer has no chat template, so prompts are used as raw text.")
        for name in ("chat_template", "template_kwargs"):
            if getattr(self._config, name):
                log.warning(f"data.{name} has no effect on prompts, because they are raw text.")

    def _check_template_kwargs(self) -> None:
        for name in self._config.template_kwargs:
            if name in self._reserved:
                raise ConfigError(
                    f"data.template_kwargs has {name}, which baton sets itself. Remove it."
                )
            known = self._template_names(self._config.template_kwargs.get("tools"))
            if name not in known and not (name == _DATE and CLOCK in known):
                log.warning(
                    f"data.template_kwargs.{name} has no effect, because the chat template does "
                    f"not read it.{suggestion(name, known)}"
                )

    def _check_shown(self) -> None:
        """Jinja prints nothing for a misspelt name, so a template can lose text without failing."""
        if (text := self._trial(bool(self._config.system_prompt) and self.shows_system)) is None:
            return  # if real rows fail too, the first of them is named
        if _USER not in text.lower():
            raise ConfigError(
                "The chat template leaves out the user's message. Set data.chat_template to one "
                "that prints each message's content, or set data.raw_text=true."
            )

    def _template_names(self, tools: Any) -> frozenset[str]:
        return _names_in(self.tokenizer.get_chat_template(tools=tools))


def is_jinja(setting: str) -> bool:
    return "{{" in setting or "{%" in setting


def load_jinja(setting: str, key: str) -> str:
    """The template that `setting` is, or whose path it is. Errors speak of `key`."""
    if is_jinja(setting):
        return setting
    try:
        path = Path(setting).expanduser()
        return decode_text(path, path.read_bytes())
    except OSError as error:
        raise ConfigError(
            f"{key} is {setting!r}, which is not Jinja text and cannot be read as a file "
            f"({error.strerror}). Give the path of a Jinja file, or the template itself."
        ) from None


def _prefixed(text: str, message: Message) -> Message:
    if images_of(message):
        return message | {"content": [{"type": "text", "text": text}, *message["content"]]}
    return message | {"content": text + text_of(message)}


def _without_thought(prompt: str, mark: str) -> str:
    """Without the thought that a template opens at a prompt's end, or opens and closes."""
    opener, closer = re.escape(mark), re.escape(THOUGHTS[mark])
    return re.sub(rf"(?:{opener}(?:thought)?\s*(?:{closer}\s*)?|{closer}\s*)\Z", "", prompt)


@lru_cache(maxsize=8)
def _names_in(template: str) -> frozenset[str]:
    # The lexer, unlike the parser, needs none of transformers' own Jinja extensions.
    try:
        tokens = jinja2.Environment().lex(template)
        return frozenset(text for _, kind, text in tokens if kind == "name")
    except jinja2.TemplateSyntaxError as error:
        raise _template_failure("", error) from error


def _template_failure(origin: str, error: Exception) -> ConfigError | DataError:
    if isinstance(error, jinja2.TemplateSyntaxError):
        return ConfigError(
            f"The chat template is not valid Jinja at line {error.lineno} ({error.message}). "
            "Set data.chat_template to a corrected one."
        )
    return DataError(
        f"{origin}: the chat template failed with {type(error).__name__}: {error!s:.300}\n"
        "Change the row or data.system_prompt to suit it, or set data.chat_template."
    )
