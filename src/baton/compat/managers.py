"""What verl's reward managers do around a reward function."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

from baton.chat.messages import text_of
from baton.compat.scorers import BUILT_IN, ByPosition, WithLists, scorer_for
from baton.config import Config
from baton.errors import RewardError, suggestion
from baton.model import ModelSource
from baton.records import Prompt, Rollout, Score
from baton.rewards.inputs import has_channels, response_messages
from baton.rewards.scorer import Scorer
from baton.rewards.state import TrainerState
from baton.support.callables import split_name

_CALLS = {"batch": WithLists, "prime": ByPosition}


def make_scorer(config: Config) -> Scorer:
    """The run's scorer, which acts as verl's reward manager where the config asks for that."""
    functions, verl = config.reward.functions, config.verl
    is_verls = functions and (verl.reward_manager or verl.reward_fn_key or BUILT_IN in functions)
    return (_Manager if is_verls else Scorer).of(config)


class _Manager(Scorer):
    """A scorer that shows responses, and reports their scores, as verl does."""

    _run: Config

    @classmethod
    def of(cls, config: Config) -> Self:
        reward = config.reward
        if call := _CALLS.get(config.verl.reward_manager or ""):
            calls = [call(each, _name(each), reward.kwargs) for each in reward.functions]
            reward = reward.model_copy(update={"function": calls, "kwargs": {}})
        scorer = super().of(config.model_copy(update={"reward": reward}))
        scorer._run = config
        return scorer

    @cached_property
    def _source(self) -> ModelSource:
        return ModelSource.open(self._run.model)

    @property
    def columns(self) -> set[str]:
        return super().columns | set(filter(None, [self._run.verl.reward_fn_key]))

    def check(self, prompts: Sequence[Prompt]) -> None:
        if self._run.verl.reward_fn_key:
            prompts = list(map(self._with_source, prompts))
        for prompt in prompts if BUILT_IN in self._run.reward.functions else ():
            try:
                scorer_for(prompt.source or "", prompt.answer)
            except RewardError as error:
                raise RewardError(f"Cannot score {prompt.origin}. {error}") from None
        super().check(prompts)

    async def _parts(
        self, group: Sequence[Rollout], state: TrainerState
    ) -> list[Mapping[str, Score]]:
        if self._run.verl.reward_fn_key:
            group = [replace(each, prompt=self._with_source(each.prompt)) for each in group]
        if not self._run.verl.reward_manager:
            return await super()._parts(group, state)
        parts = await super()._parts([self._as_verl_shows(rollout) for rollout in group], state)
        return list(map(self._managed, parts, group))

    def _with_source(self, prompt: Prompt) -> Prompt:
        """Only the reward sees it, so metrics are still named by the row's own data_source."""
        key = self._run.verl.reward_fn_key or ""
        if (source := prompt.columns.get(key)) is None:
            raise RewardError(
                f"Cannot score {prompt.origin}. verl.reward_fn_key is {key}, but the row has no "
                f"such value.{suggestion(key, prompt.columns)} Fill it in, or name another column."
            )
        columns = {**prompt.columns, "data_source": source}
        return replace(prompt, source=str(source), columns=columns)

    def _as_verl_shows(self, rollout: Rollout) -> Rollout:
        """All that follows the prompt, with the tools' output and without special tokens."""
        source, prompt = self._source, rollout.prompt
        ids = [token for token in rollout.response_ids if token < source.token_count]
        text = source.tokenizer.decode(ids, skip_special_tokens=True)
        if has_channels(rollout):  # whose analysis would pass for the answer
            text = "\n".join(filter(None, map(text_of, response_messages(rollout))))
        info = prompt.columns.get("extra_info") or {}
        info = {**info, "rollout_reward_scores": {}} if isinstance(info, Mapping) else info
        columns = {**prompt.columns, "extra_info": info}
        if self._run.verl.reward_manager == "batch":
            columns["verl_row"] = text, prompt.answer, info
        return replace(rollout, response=text, prompt=replace(prompt, columns=columns))

    def _managed(self, parts: Mapping[str, Score], rollout: Rollout) -> Mapping[str, Score]:
        """verl has one function, so the first part stands for it."""
        name, score = next(iter(parts.items()), ("", Score(None)))
        if score.value is None:
            return parts
        value, extras, config = score.value, dict(score.extras), self._run.verl
        if not extras and score.pred is None and not score.error:  # it returned a bare number
            extras["acc"] = value
        if config.overlong_per_token:
            excess = max(len(rollout.response_ids) - config.overlong_after, 0)
            penalty = excess * config.overlong_per_token
            extras |= {"raw_score": value, "overlong_reward": -penalty, "overlong": excess > 0}
            value -= penalty
        return {**parts, name: replace(score, value=value, extras=extras)}


def _name(function: object) -> str:
    name = split_name(function)[1] if isinstance(function, str) else None
    return name or getattr(function, "__name__", "compute_score")
