"""What a rollout worker needs to play and score as the driver would."""

import pickle
from contextlib import ExitStack
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any, Self

from baton.config import AlgorithmConfig, Config
from baton.config.pickling import dumps
from baton.config.sections.cluster import SyncConfig
from baton.config.sections.train import TrackingConfig
from baton.errors import BatonError, ConfigError
from baton.model import ModelSource
from baton.plan import Checked, Generation, Plan
from baton.rewards.pool import default_size
from baton.support import secrets
from baton.support.callables import load_callable, names_of
from baton.workers.surroundings import Surroundings

_PROCESS = token_hex(8)  # a process id may be the same on two nodes
_ELSEWHERE = (
    "This rollout worker is not on the driver's node. Give its node what it lacks, or remove "
    "cluster.rollout_workers, which keeps your code beside the driver."
)


@dataclass(frozen=True, slots=True, kw_only=True)
class RolloutSpec:
    """The part of a plan that a rollout worker needs, without the user's data."""

    pickled: bytes = field(repr=False)  # the config, which may need the user's files to be read
    needs_reward: bool
    checked: Checked
    chat_template: Any  # the one that the prompts were made with
    agents: list[str]  # the names of the user's
    tools: list[str]
    driver: str
    # These differ from worker to worker.
    surroundings: Surroundings
    commits: dict[str, str] = field(default_factory=dict)  # of models on the Hub, by name
    on_node: int = 1  # the rollout workers that share its node
    judge_concurrency: int = 1  # its share of the run's
    max_episodes: int | None = None  # likewise
    is_asked_for: bool = False  # by the user's count, and not by default

    @classmethod
    def of(cls, plan: Plan) -> Self:
        """That of a worker on the driver's node."""
        config, generation = plan.config, plan.generation
        assert generation
        config = generation.playing(config).changed(
            {
                **dict.fromkeys(("data.train", "data.val", "data.chat_template")),
                "rollout.engine": "native",
                "rollout.engine_kwargs": {},
                "algorithm": AlgorithmConfig(teacher=config.algorithm.teacher),
                "sync": SyncConfig(),
                "tracking": TrackingConfig(),
            }
        )
        try:
            pickled = dumps((config, generation.make_scorer))
        except Exception as error:
            raise ConfigError(
                f"Your reward, agent or tools cannot be sent to a rollout worker: {error}. Name "
                "them as file.py:name, or set cluster.rollout_workers=0."
            ) from error
        return cls(
            pickled=pickled,
            needs_reward=generation.needs_reward,
            checked=generation.checked,
            chat_template=plan.source.tokenizer.chat_template,
            agents=[name for each in generation.agents.in_use for name in names_of(each.function)],
            tools=generation.agents.toolbox.names,
            driver=_PROCESS,
            surroundings=Surroundings.on_drivers_node(),
        )

    @property
    def has_own_process(self) -> bool:
        return self.driver != _PROCESS

    def open(self, stack: ExitStack) -> tuple[Generation, ModelSource]:
        """On the worker. Its rewards' processes and tools' servers run until `stack` is closed."""
        try:
            with secrets.hidden_from_errors():
                return self._open(stack)
        except BatonError as error:
            if self.surroundings.is_drivers_node or not self.is_asked_for:
                raise
            raise type(error)(f"{error}\n{_ELSEWHERE}") from None

    def _open(self, stack: ExitStack) -> tuple[Generation, ModelSource]:
        if self.has_own_process:
            self.surroundings.enter(stack)
        try:
            config, make_scorer = pickle.loads(self.pickled)
        except Exception as error:
            raise ConfigError(
                f"Your reward, agent or tools cannot be rebuilt in a rollout worker: {error!r}. "
                "Install what they import, or name them as file.py:name."
            ) from None
        config = self._with_shares(config)
        secrets.remember(config.model_dump())
        generation = Generation.open(config, stack, make_scorer, needs_reward=self.needs_reward)
        source = ModelSource.open(config.model, commits=self.commits)
        source.tokenizer.chat_template = self.chat_template
        if model := generation.scorer.model:
            model.is_raw = config.data.raw_text or not self.chat_template
        generation.adopt(self.checked, source)
        self._check(generation)
        return generation, source

    def _with_shares(self, config: Config) -> Config:
        shares = {"judge.concurrency": self.judge_concurrency}
        if self.max_episodes:
            shares["rollout.max_episodes"] = self.max_episodes
        if config.reward.workers is None:
            shares["reward.workers"] = default_size(self.on_node)
        return config.changed(shares)

    def _check(self, generation: Generation) -> None:
        """Load now what would otherwise fail in the first step."""
        for name in self.agents:
            load_callable(name, "A row's agent")
        if functions := generation.scorer.functions:
            functions.wait_until_loaded()
        self.surroundings.check_packages()
        if (tools := generation.agents.toolbox.names) != self.tools:
            raise ConfigError(
                f"tools.use gives a rollout worker the tools {', '.join(tools)}, but the prompts "
                f"show {', '.join(self.tools)}. Have each copy of a server list the same."
            )
