"""Turns prompts into token ids, under the chat template or as raw text."""

import inspect
import logging
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import jinja2

from baton.config import DataConfig
from baton.data.calls import check_shown, readable_calls
from baton.data.content import Content
from baton.data.prompt_template import load_jinja
from baton.data.rows import Notes
from baton.errors import ConfigError, DataError, suggestion
from baton.reasoning import THOUGHTS, leading_mark
from baton.records import Message, TokenIds

# Without `verbose`, the tokenizer warns of long prompts, which are dropped and counted anyway.
_IDS_ONLY = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}

_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True)
_SWITCHES |= dict.fromkeys(("false", "no", "off", "0"), False)
_USER, _SYSTEM = "userprobe", "systemprobe"

log = logging.getLogger(__name__)


class Encoder:
    """The one way from a prompt to its ids, for the length filter, training and validation."""

    def __init__(
        self, config: DataConfig, tokenizer: Any, notes: Notes, *, is_checked: bool = False
    ) -> None:
        self._config, self._tokenizer, self._notes = config, tokenizer, notes
        if config.chat_template:
            tokenizer.chat_template = load_jinja(config.chat_template, "data.chat_template")
        self.is_raw = config.raw_text or not tokenizer.chat_template
        # Only the leading special ids are wanted: a closing EOS would end the text.
        self._raw_start = _leading_special_ids(tokenizer)
        self._start = self._raw_start if self.is_raw else []
        self._switches: dict[tuple[str, Any], Any] = {}
        if is_checked:
            return
        if self.is_raw:
            self._report_raw_text()
        else:
            self._check_template_kwargs()
            self._check_shown()

    def encode(self, batch: Sequence[Content]) -> list[TokenIds]:
        if self.is_raw:
            return self.tokenize([self.raw_text(each) for each in batch])
        for each in batch:
            self.note_unread_tools(each)
        return self.tokenize([self._prompt_text(each) for each in batch])

    def raw_text(self, content: Content) -> str:
        origin, prompt, tools = content[:3]
        if not isinstance(prompt, str):
            cause, fix = "the tokenizer has none", "Set data.chat_template to a Jinja file"
            if self._config.raw_text:
                cause, fix = "data.raw_text is true", "Set data.raw_text=false"
            raise DataError(
                f"{origin}: a list of messages needs a chat template, but {cause}. {fix}, "
                "or give prompts as strings."
            )
        if tools:
            self._notes.add(origin, "tools have no effect, because prompts are raw text.")
        system = self._system(content)
        return f"{system}\n\n{prompt}" if system else prompt

    def render(
        self, content: Content, chat: list[Message], *, opens_turn: bool, continues: bool = False
    ) -> str:
        """The text of `chat`, which is a part of `content`, under the template."""
        if continues and (mark := leading_mark(prefill := chat[-1].get("content") or "")):
            # Templates take a turn's thought for a finished one, and close, move or drop it.
            return (
                _without_thought(self.render(content, chat[:-1], opens_turn=True), mark) + prefill
            )
        settings = self._settings(content)
        try:
            return self._tokenizer.apply_chat_template(
                chat,
                add_generation_prompt=opens_turn,
                continue_final_message=continues,
                tokenize=False,
                **settings,
            )
        except Exception as error:
            raise _template_failure(content.origin, error) from error

    def tokenize(self, texts: list[str]) -> list[TokenIds]:
        """The ids of texts from `raw_text` or `render`."""
        return self._with_single_bos([self._start + ids for ids in self.bare_ids(texts)])

    def tokenize_raw(self, text: str) -> TokenIds:
        """As raw text, also where prompts have a template."""
        return self._with_single_bos([self._raw_start + self.bare_ids([text])[0]])[0]

    def with_readable_calls(self, content: Content, chat: list[Message]) -> list[Message]:
        return readable_calls(chat, lambda probe: self.render(content, probe, opens_turn=False))

    def bare_ids(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(texts, add_special_tokens=False, **_IDS_ONLY)["input_ids"]

    def note_unread_tools(self, content: Content) -> None:
        if content.tools and "tools" not in self._template_names(content.tools):
            self._notes.add(
                content.origin,
                "tools have no effect, because the chat template does not read them. Set "
                "data.chat_template to one that does.",
            )

    def chat(self, content: Content) -> list[Message]:
        prompt = content.prompt
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        first, has_own = chat[0], chat[0]["role"] in ("system", "developer")
        if has_own and self._config.system_prompt:
            self._note_own_system(content)
        if content.system and (has_own or not self._shows_system):
            text = f"{self._system(content)}\n\n{first.get('content', '')}"
            return [first | {"content": text}, *chat[1:]]
        if has_own or not (system := self._system(content)):
            return chat
        return [{"role": "system", "content": system}, *chat]

    def variables(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """`data.template_kwargs` under a row's `own`, with words for yes and no as booleans."""
        given = self._config.template_kwargs | dict(own)
        return {name: self._as_switch(name, value) for name, value in given.items()}

    def _as_switch(self, name: str, value: Any) -> Any:
        """Jinja takes "no" for true. It stays text only where the template reads it as a word."""
        if type(value) not in (str, int) or (word := str(value).strip().lower()) not in _SWITCHES:
            return value
        if (name, value) not in self._switches:
            other = "qzotherqz" if isinstance(value, str) else 7919
            is_read = self._probe(**{name: value}) != self._probe(**{name: other})
            self._switches[name, value] = value if is_read else _SWITCHES[word]
        return self._switches[name, value]

    def _settings(self, content: Content) -> dict[str, Any]:
        for name in content.template_kwargs:
            if name in self._reserved:
                raise DataError(
                    f"{content.origin}: chat_template_kwargs has {name}, which baton sets itself. "
                    "Remove it."
                )
        tools = {"tools": content.tools} if content.tools else {}
        return self.variables(content.template_kwargs) | tools

    def _prompt_text(self, content: Content) -> str:
        chat = self.with_readable_calls(content, self.chat(content))
        is_prefill = chat[-1]["role"] == "assistant"
        text = self.render(content, chat, opens_turn=not is_prefill, continues=is_prefill)
        check_shown(content.origin, chat, text)
        return text

    def _system(self, content: Content) -> str | None:
        if content.system and self._config.system_prompt:
            self._note_own_system(content)
        return content.system or self._config.system_prompt

    def _note_own_system(self, content: Content) -> None:
        note = "the row's own system message is used, not data.system_prompt."
        self._notes.add(content.origin, note)

    @cached_property
    def _shows_system(self) -> bool:
        return self.is_raw or _SYSTEM in (self._probe(True) or "").lower()

    @cached_property
    def _reserved(self) -> set[str]:
        """These would reach the tokenizer instead of the template, and could truncate or pad."""
        names = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"}
        return names - {"tools", "documents"}

    def _probe(self, with_system: bool = False, /, **variables: Any) -> str | None:
        """A trial conversation's text, or None where the template fails on it."""
        chat = [{"role": "system", "content": _SYSTEM}] if with_system else []
        try:
            return self._tokenizer.apply_chat_template(
                [*chat, {"role": "user", "content": _USER}],
                tokenize=False,
                add_generation_prompt=True,
                **self._config.template_kwargs | variables,
            )
        except Exception:  # a template is a program, and may raise anything
            return None

    def _with_single_bos(self, encoded: list[list[int]]) -> list[TokenIds]:
        """Text that spells out BOS would otherwise repeat the tokenizer's or the template's."""
        doubled = [self._tokenizer.bos_token_id] * 2
        return [tuple(ids[1:] if ids[:2] == doubled else ids) for ids in encoded]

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
            if name not in known:
                log.warning(
                    f"data.template_kwargs.{name} has no effect, because the chat template does "
                    f"not read it.{suggestion(name, known)}"
                )

    def _check_shown(self) -> None:
        """Jinja prints nothing for a misspelt name, so a template can lose text without failing."""
        has_system = bool(self._config.system_prompt)
        if (text := self._probe(has_system)) is None:
            return  # if real rows fail too, the first of them is named
        if _USER not in text.lower():
            raise ConfigError(
                "The chat template leaves out the user's message. Set data.chat_template to one "
                "that prints each message's content, or set data.raw_text=true."
            )
        if has_system and _SYSTEM not in text.lower():
            log.warning("data.system_prompt has no effect, because the chat template omits it.")

    def _template_names(self, tools: Any) -> frozenset[str]:
        return _names_in(self._tokenizer.get_chat_template(tools=tools))


def _without_thought(prompt: str, mark: str) -> str:
    """Without the thought that a template opens at a prompt's end, or opens and closes."""
    opener, closer = re.escape(mark), re.escape(THOUGHTS[mark])
    return re.sub(rf"(?:{opener}(?:thought)?\s*(?:{closer}\s*)?|{closer}\s*)\Z", "", prompt)


def _leading_special_ids(tokenizer: Any) -> list[int]:
    probe = tokenizer("a", return_special_tokens_mask=True)
    mask = [*probe["special_tokens_mask"], 0]
    return probe["input_ids"][: mask.index(0)]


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
