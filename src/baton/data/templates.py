"""Turns prompts into token ids, under the chat template or as raw text."""

import inspect
import logging
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from baton.config import DataConfig
from baton.data.content import Content
from baton.data.rows import Notes
from baton.data.text import read_text
from baton.errors import ConfigError, DataError, suggestion
from baton.records import Message, TokenIds

# Without `verbose`, the tokenizer warns of long prompts, which are dropped and counted anyway.
_IDS_ONLY = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}

log = logging.getLogger(__name__)


class Encoder:
    """The one way from a prompt to its ids, for the length filter, training and validation."""

    def __init__(
        self, config: DataConfig, tokenizer: Any, notes: Notes, *, is_checked: bool = False
    ) -> None:
        self._config, self._tokenizer, self._notes = config, tokenizer, notes
        if config.chat_template:
            tokenizer.chat_template = _load_template(config.chat_template)
        self.is_raw = config.raw_text or not tokenizer.chat_template
        # Only the leading special ids are wanted: a closing EOS would end the text.
        self._start = _leading_special_ids(tokenizer) if self.is_raw else []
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
        encoded = []
        for _, alike in groupby(batch, lambda each: (repr(each.tools), _is_prefill(each))):
            encoded += self._encode_chats(list(alike))
        return encoded

    def raw_text(self, content: Content) -> str:
        origin, prompt, tools, _ = content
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
        system = self._config.system_prompt
        return f"{system}\n\n{prompt}" if system else prompt

    def render(
        self, content: Content, chat: list[Message], *, opens_turn: bool, continues: bool = False
    ) -> str:
        """The text of `chat`, which is a part of `content`, under the template."""
        try:
            return self._tokenizer.apply_chat_template(
                chat,
                add_generation_prompt=opens_turn,
                continue_final_message=continues,
                tokenize=False,
                **self._settings(content),
            )
        except Exception as error:
            raise _template_failure(content.origin, error) from error

    def tokenize(self, texts: list[str]) -> list[TokenIds]:
        """The ids of texts from `raw_text` or `render`."""
        return self._with_single_bos([self._start + ids for ids in self.bare_ids(texts)])

    def bare_ids(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(texts, add_special_tokens=False, **_IDS_ONLY)["input_ids"]

    def note_unread_tools(self, content: Content) -> None:
        if content.tools and "tools" not in self._template_names(content.tools):
            self._notes.add(
                content.origin,
                "tools have no effect, because the chat template does not read them. Set "
                "data.chat_template to one that does.",
            )

    def _settings(self, content: Content) -> dict[str, Any]:
        return self._config.template_kwargs | ({"tools": content.tools} if content.tools else {})

    def _encode_chats(self, batch: list[Content]) -> list[TokenIds]:
        """Encode prompts that have the same tools and the same kind of last turn."""
        first = batch[0]
        chats = [self.chat(each) for each in batch]

        def apply(chats: list[list[Message]]) -> list[list[int]]:
            return self._tokenizer.apply_chat_template(
                chats,
                add_generation_prompt=not _is_prefill(first),
                continue_final_message=_is_prefill(first),
                return_dict=False,
                tokenizer_kwargs=dict(_IDS_ONLY),
                **self._settings(first),
            )

        try:
            encoded = apply(chats)
        except Exception:  # a template is a program, and may raise anything
            encoded = []
            for each, chat in zip(batch, chats, strict=True):
                try:
                    encoded += apply([chat])
                except Exception as error:
                    raise _template_failure(each.origin, error) from error
        for each in batch:
            self.note_unread_tools(each)
        return self._with_single_bos(encoded)

    def chat(self, content: Content) -> list[Message]:
        prompt = content.prompt
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not self._config.system_prompt:
            return chat
        if chat[0]["role"] in ("system", "developer"):
            self._notes.add(
                content.origin, "the row's own system message is used, not data.system_prompt."
            )
            return chat
        return [{"role": "system", "content": self._config.system_prompt}, *chat]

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
        # These would reach the tokenizer instead of the template, and could truncate or pad.
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"}
        for name in self._config.template_kwargs:
            if name in reserved - {"tools", "documents"}:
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
        user, system = "userprobe", "systemprobe"
        chat = [{"role": "system", "content": system}] if self._config.system_prompt else []
        try:
            text = self._tokenizer.apply_chat_template(
                [*chat, {"role": "user", "content": user}],
                tokenize=False,
                add_generation_prompt=True,
                **self._config.template_kwargs,
            )
        except Exception:
            return  # if real rows fail too, the first of them is named
        if user not in text.lower():
            raise ConfigError(
                "The chat template leaves out the user's message. Set data.chat_template to one "
                "that prints each message's content, or set data.raw_text=true."
            )
        if chat and system not in text.lower():
            log.warning("data.system_prompt has no effect, because the chat template omits it.")

    def _template_names(self, tools: Any) -> frozenset[str]:
        return _names_in(self._tokenizer.get_chat_template(tools=tools))


def _is_prefill(content: Content) -> bool:
    return not isinstance(content.prompt, str) and content.prompt[-1]["role"] == "assistant"


def _leading_special_ids(tokenizer: Any) -> list[int]:
    probe = tokenizer("a", return_special_tokens_mask=True)
    mask = [*probe["special_tokens_mask"], 0]
    return probe["input_ids"][: mask.index(0)]


def _load_template(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return read_text(Path(setting).expanduser())
    except OSError as error:
        raise ConfigError(
            f"data.chat_template is {setting!r}, which is not Jinja text and cannot be read as a "
            f"file ({error.strerror}). Give the path of a Jinja file, or the template itself."
        ) from None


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
