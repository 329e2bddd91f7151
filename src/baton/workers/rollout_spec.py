"""What a rollout worker needs to play and score as the driver would."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from baton.config import AlgorithmConfig, Config
from baton.config.pickling import ByValue
from baton.config.schema import TrackingConfig
from baton.model import ModelSource
from baton.plan import Generation, MakeScorer, Plan
from baton.support import secrets


@dataclass(frozen=True, slots=True, kw_only=True)
class RolloutSpec:
    """The part of a plan that a rollout worker needs, without the user's data."""

    config: list[Config]
    make_scorer: MakeScorer
    needs_reward: bool
    chat_template: Any  # the one that the prompts were made with
    commits: dict[str, str]  # of models on the Hub, by name
    driver_pid: int

    @classmethod
    def of(cls, plan: Plan, commits: dict[str, str]) -> Self:
        config, generation = plan.config, plan.generation
        assert generation
        own = {
            "data": config.data.model_copy(update={"train": None, "val": None}),
            "rollout": config.rollout.model_copy(update={"engine": "native"}),
            "algorithm": AlgorithmConfig(teacher=config.algorithm.teacher),
            "tracking": TrackingConfig(),
        }
        return cls(
            config=ByValue([config.model_copy(update=own)]),
            make_scorer=generation.make_scorer,
            needs_reward=generation.needs_reward,
            chat_template=plan.source.tokenizer.chat_template,
            commits=commits,
            driver_pid=os.getpid(),
        )

    @property
    def has_own_process(self) -> bool:
        return os.getpid() != self.driver_pid

    def open(self, stack: ExitStack) -> tuple[Generation, ModelSource]:
        """On the worker. Its rewards' processes and tools' servers run until `stack` is closed."""
        [config] = self.config
        secrets.remember(config.model_dump())
        generation = Generation.open(
            config, stack, self.make_scorer, needs_reward=self.needs_reward
        )
        source = ModelSource.open(config.model, commits=self.commits)
        source.tokenizer.chat_template = self.chat_template
        if model := generation.scorer.model:
            model.is_raw = config.data.raw_text or not self.chat_template
        return generation, source
