"""A reward model apart from its weights: from rollouts to token ids, and from logits to scores."""

import logging
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from baton.arrays import Ints
from baton.config.sections.rewards import RewardModelConfig
from baton.errors import ConfigError, RewardError, suggestion
from baton.records import Message, Prompt, Rollout, Score, StopReason
from baton.rewards.classifier import ClassifierInput, ClassifierSource
from baton.rewards.inputs import (
    as_chat,
    as_text,
    escape_tokens,
    response_messages,
    warn_of_images,
    without_analysis,
)
from baton.support.template_date import at_date

logger = logging.getLogger(__name__)

_NO_LIMIT = 10**9  # a tokenizer that states none has a larger number
Classify = Callable[[Sequence[ClassifierInput]], Awaitable[list[list[float]]]]
Encoded = tuple[ClassifierInput, bool] | Score  # a row and whether it was cut, or why there is none


class RewardModel:
    """A sequence classifier as a reward. `connect` gives it the workers that hold the weights."""

    def __init__(self, config: RewardModelConfig, trust_remote_code: bool) -> None:
        assert config.path
        self.config, self.source = config, ClassifierSource(config.path, trust_remote_code)
        settings = self.source.config()
        self._label, self._kind = _label(config, settings), settings.problem_type
        self._encoder = RolloutEncoder(config.text, self.source.tokenizer(), settings)
        self._classify: Classify | None = None
        self.is_raw = False  # whether the policy continues its prompts as plain text
        self._has_warned = False

    @property
    def probe(self) -> ClassifierInput:
        return self._try(Prompt(0, "a trial prompt", "How are you?", ()), "Well.")

    def connect(self, classify: Classify, *, is_raw: bool) -> None:
        self._classify, self.is_raw = classify, is_raw

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Try a prompt of each sequence of roles, as only a chat template can refuse one."""
        if self.config.text == "auto" and self._encoder.form == "joined":
            logger.info(
                "The reward model has no chat template, so it reads prompt and response as one "
                "text. If it was trained on another form, set reward_model.text."
            )
        kinds: dict[tuple[str, ...], Prompt] = {}
        for prompt in prompts:
            messages = [] if isinstance(prompt.content, str) else prompt.content
            kinds.setdefault(tuple(message["role"] for message in messages), prompt)
        for prompt in kinds.values():
            if self._try(prompt, "yes") == self._try(prompt, "no no"):
                raise RewardError(
                    f"The model at reward_model.path would not see the response to {prompt.origin}"
                    ": its chat template or tokenizer drops it. Set reward_model.text=joined, or "
                    "save the model with its own tokenizer."
                )

    def encode(self, rollouts: Sequence[Rollout]) -> list[Encoded]:
        warn_of_images("The reward model", ((r.prompt.content, r.messages) for r in rollouts))
        found: list[Encoded] = []
        for rollout in rollouts:
            try:
                row, is_cut = self._encoder.encode(rollout, is_raw=self.is_raw)
                found.append((ClassifierInput(*map(Ints, row)), is_cut))
            except RewardError as error:  # a template may refuse what one episode did
                found.append(Score.failure(str(error)))
        return found

    async def score(self, given: Sequence[Encoded]) -> list[Score]:
        assert self._classify, "connect comes first"
        scores = {index: each for index, each in enumerate(given) if isinstance(each, Score)}
        encoded = {index: each for index, each in enumerate(given) if not isinstance(each, Score)}
        # Equal texts run once. In two batches they could differ by rounding, which an advantage
        # that divides by the group's spread would magnify.
        rows = list(dict.fromkeys(row for row, _ in encoded.values()))
        values = dict(zip(rows, map(self._value, await self._classify(rows)), strict=True))
        if (cuts := sum(is_cut for _, is_cut in encoded.values())) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"{cuts} of {len(given)} texts exceed the reward model's context of "
                f"{self._encoder.context} tokens, so it reads only their ends. "
                "reward/reward_model/truncated/mean has each step's share."
            )
        for index, (row, is_cut) in encoded.items():
            scores[index] = (
                Score(values[row], {"truncated": float(is_cut)})
                if math.isfinite(values[row])
                else Score.failure("Its logits are not finite. Try model.dtype=float32.")
            )
        return [scores[index] for index in range(len(given))]

    def _try(self, prompt: Prompt, response: str) -> ClassifierInput:
        rollout = Rollout("", "", prompt, response, (), (), (), (), StopReason.STOP)
        return self._encoder.encode(rollout, is_raw=self.is_raw)[0]

    def _value(self, logits: list[float]) -> float:
        if len(logits) == 1 or self._kind == "regression":
            return logits[self._label]
        row = torch.tensor(logits, dtype=torch.float64, device="cpu")
        shares = row.sigmoid() if self._kind == "multi_label_classification" else row.softmax(0)
        return float(shares[self._label])


def _label(config: RewardModelConfig, settings: PreTrainedConfig) -> int:
    """The index of the logit that counts."""
    names = [str(settings.id2label[index]) for index in range(settings.num_labels)]
    if config.label is None:
        if len(names) == 1:
            return 0
        raise ConfigError(
            f"reward_model.path is {config.path}, which has {len(names)} labels. Set "
            f"reward_model.label to the one to reward: {', '.join(names[:20])}."
        )
    numbers = [str(index) for index in range(len(names))]
    for known, label in ((names, config.label), ([n.lower() for n in names], config.label.lower())):
        if label in known:
            return known.index(label)
    if config.label in numbers:
        return int(config.label)
    raise ConfigError(
        f"reward_model.label is {config.label}, which the model does not have."
        f"{suggestion(config.label, names) or suggestion(config.label.upper(), names)} Give a "
        f"number from 0 to {numbers[-1]}, or one of: {', '.join(names[:20])}."
    )


class RolloutEncoder:
    """Tokenizes a prompt and its response in the form that reward_model.text names."""

    def __init__(
        self, form: str, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
    ) -> None:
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

    def encode(self, rollout: Rollout, *, is_raw: bool) -> tuple[ClassifierInput, bool]:
        """The row, and whether it lost its start. `is_raw`: the policy continues plain text."""
        rollout = without_analysis(rollout)
        if self.form == "chat":
            return self._chat(
                rollout.prompt, escape_tokens(response_messages(rollout), self._special)
            )
        response, content = escape_tokens(rollout.response, self._special), rollout.prompt.content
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

    def _plain(self, texts: list[str], **settings: Any) -> ClassifierInput:
        tokenizer = self._tokenizer
        # As a batch of one, or an empty response would be taken for no second text.
        encoded = tokenizer(
            *([text] for text in texts),
            return_token_type_ids=self._has_types,
            verbose=False,
            **settings,
        )
        if not (ids := encoded["input_ids"][0]):  # a model needs some token to read out
            return ClassifierInput((tokenizer.eos_token_id or 0,), (0,) * self._has_types)
        return ClassifierInput(
            tuple(ids), tuple(encoded["token_type_ids"][0]) if self._has_types else ()
        )

    def _chat(self, prompt: Prompt, messages: list[Message]) -> tuple[ClassifierInput, bool]:
        tokenizer = self._tokenizer
        try:
            template = at_date(tokenizer.get_chat_template())
            text = tokenizer.apply_chat_template(
                as_chat(prompt, messages), chat_template=template, tokenize=False
            )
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
        return ClassifierInput(tuple(ids)), excess > 0


def _context(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> int:
    stated = int(min(tokenizer.model_max_length, _NO_LIMIT))
    positions = getattr(config, "max_position_embeddings", None) or 0
    if positions <= 0:
        return stated
    # RoBERTa and its kin number positions from 2, which only their tokenizers' limit shows.
    return stated if stated <= positions else positions - 2
