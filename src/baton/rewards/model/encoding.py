"""From a prompt and its response to the ids that the reward model reads."""

import re
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from baton.errors import ConfigError, RewardError
from baton.records import Message, Prompt, Rollout
from baton.rewards.model.classifier import Row
from baton.rewards.texts import as_chat, as_text, defuse, response_messages

_NO_LIMIT = 10**9  # a tokenizer that states none has a larger number


class Encoder:
    def __init__(
        self, form: str, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
    ) -> None:
        """`form` is reward_model.text."""
        self._tokenizer, config = tokenizer, config.get_text_config()
        self.form = form if form != "auto" else "chat" if tokenizer.chat_template else "joined"
        if self.form == "chat" and not tokenizer.chat_template:
            raise ConfigError(
                "reward_model.text is chat, but the tokenizer of reward_model.path has no chat "
                "template. Set it to response, joined or pair, as the model was trained."
            )
        self.context = _context(tokenizer, config)
        tokenizer.truncation_side = "left"
        self._has_types = (getattr(config, "type_vocab_size", None) or 0) > 1
        added = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        ]
        special = sorted({t for t in (*added, *tokenizer.all_special_tokens) if len(t.strip()) > 1})
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)", re.IGNORECASE)

    def encode(self, rollout: Rollout, *, is_raw: bool) -> tuple[Row, bool]:
        """The row, and whether it lost its start. `is_raw`: the policy continues plain text."""
        if self.form == "chat":
            return self._chat(rollout.prompt, defuse(response_messages(rollout), self._special))
        response, content = defuse(rollout.response, self._special), rollout.prompt.content
        texts = [response]
        if self.form == "pair":
            texts = [as_text(content), response]
        elif self.form == "joined":
            goes_on = is_raw if isinstance(content, str) else content[-1]["role"] == "assistant"
            texts = [("" if goes_on else "\n\n").join((as_text(content), response))]
        row = self._plain(texts)
        if len(row.ids) <= self.context:
            return row, False
        return self._plain(texts, truncation=True, max_length=self.context), True

    def _plain(self, texts: list[str], **settings: Any) -> Row:
        tokenizer = self._tokenizer
        # As a batch of one, or an empty response would be taken for no second text.
        encoded = tokenizer(
            *([text] for text in texts),
            return_token_type_ids=self._has_types,
            verbose=False,
            **settings,
        )
        if not (ids := encoded["input_ids"][0]):  # a model needs some token to read out
            return Row((tokenizer.eos_token_id or 0,), (0,) * self._has_types)
        return Row(tuple(ids), tuple(encoded["token_type_ids"][0]) if self._has_types else ())

    def _chat(self, prompt: Prompt, messages: list[Message]) -> tuple[Row, bool]:
        tokenizer = self._tokenizer
        try:
            text = tokenizer.apply_chat_template(as_chat(prompt, messages), tokenize=False)
        except Exception as error:  # a template is a program, and may raise anything
            raise RewardError(
                f"The chat template of reward_model.path fails on {prompt.origin}, with "
                f"{type(error).__name__}: {error!s:.300}\nChange the row, or set "
                "reward_model.text=joined."
            ) from error
        # The template writes the special tokens, and the tokenizer would add a second BOS.
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if (excess := len(ids) - self.context) > 0:
            kept = int(ids[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id))
            del ids[kept : kept + excess]
        return Row(tuple(ids)), excess > 0


def _context(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> int:
    stated = int(min(tokenizer.model_max_length, _NO_LIMIT))
    positions = getattr(config, "max_position_embeddings", None) or 0
    if positions <= 0:
        return stated
    # RoBERTa and its kin number positions from 2, which only their tokenizers' limit shows.
    return stated if stated <= positions else positions - 2
