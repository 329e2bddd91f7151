"""The driver's side of a reward model: from rollouts to batches, and from logits to scores."""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence

import torch
from transformers import PreTrainedConfig

from baton.config.scoring import RewardModelConfig
from baton.errors import ConfigError, RewardError, suggestion
from baton.records import Prompt, Rollout, Score, StopReason
from baton.rewards.model.classifier import Row
from baton.rewards.model.encoding import Encoder
from baton.rewards.model.source import ClassifierSource

logger = logging.getLogger(__name__)

Classify = Callable[[Sequence[Row]], Awaitable[list[list[float]]]]


class RewardModel:
    """It reads no weights. `connect` gives it the workers that have them."""

    def __init__(self, config: RewardModelConfig, trust_remote_code: bool) -> None:
        assert config.path
        self.config, self.source = config, ClassifierSource(config.path, trust_remote_code)
        settings = self.source.config()
        self._label, self._kind = _label(config, settings), settings.problem_type
        self._encoder = Encoder(config.text, self.source.tokenizer(), settings)
        self._classify: Classify | None = None
        self._is_raw = self._has_warned = False

    @property
    def probe(self) -> Row:
        return self._try(Prompt(0, "a trial prompt", "How are you?", ()), "Well.")

    def connect(self, classify: Classify, *, is_raw: bool) -> None:
        """`is_raw`: the policy continues its prompts as plain text."""
        self._classify, self._is_raw = classify, is_raw

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Only a chat template can refuse a row, and it goes by the roles."""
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

    async def score(self, rollouts: Sequence[Rollout]) -> list[Score]:
        assert self._classify, "Crew.start_reward_model comes first"
        encoded: dict[int, tuple[Row, bool]] = {}
        scores: dict[int, Score] = {}
        for index, rollout in enumerate(rollouts):
            try:
                encoded[index] = self._encoder.encode(rollout, is_raw=self._is_raw)
            except RewardError as error:  # a template may refuse what one episode did
                scores[index] = Score.failure(str(error))
        # Equal texts run once. In two batches they could differ by rounding, which an advantage
        # that divides by the group's spread would magnify.
        rows = list(dict.fromkeys(row for row, _ in encoded.values()))
        values = dict(zip(rows, map(self._value, await self._classify(rows)), strict=True))
        self._warn_of_cuts(sum(is_cut for _, is_cut in encoded.values()), len(rollouts))
        for index, (row, is_cut) in encoded.items():
            scores[index] = (
                Score(values[row], {"truncated": float(is_cut)})
                if math.isfinite(values[row])
                else Score.failure("Its logits are not finite. Try model.dtype=float32.")
            )
        return [scores[index] for index in range(len(rollouts))]

    def _try(self, prompt: Prompt, response: str) -> Row:
        rollout = Rollout("", "", prompt, response, (), (), (), (), StopReason.STOP)
        return self._encoder.encode(rollout, is_raw=self._is_raw)[0]

    def _value(self, logits: list[float]) -> float:
        if len(logits) == 1 or self._kind == "regression":
            return logits[self._label]
        row = torch.tensor(logits, dtype=torch.float64, device="cpu")
        shares = row.sigmoid() if self._kind == "multi_label_classification" else row.softmax(0)
        return float(shares[self._label])

    def _warn_of_cuts(self, count: int, total: int) -> None:
        if count and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%d of %d texts exceed the reward model's context of %d tokens, so it reads only "
                "their ends. reward/reward_model/truncated/mean has each step's share.",
                *(count, total, self._encoder.context),
            )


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
