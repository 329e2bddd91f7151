"""The whole config: its sections, and what follows from several of them."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Literal

from pydantic import (
    Field,
)

from baton.config.commands import Command, why_unused
from baton.config.sections.algorithm import (
    AlgorithmConfig,
    CriticConfig,
    DpoConfig,
    OptimConfig,
)
from baton.config.sections.cluster import ClusterConfig, SyncConfig
from baton.config.sections.data import DataConfig
from baton.config.sections.model import ModelConfig
from baton.config.sections.rewards import JudgeConfig, RewardConfig, RewardModelConfig
from baton.config.sections.rollout import EvalConfig, RolloutConfig, ToolsConfig
from baton.config.sections.train import CheckpointConfig, TrackingConfig, TrainConfig
from baton.config.sections.values import Section, Text
from baton.config.sections.verl import VerlConfig


class Config(Section):
    """All the settings of a run, as `load_config` gives them."""

    model: ModelConfig
    data: DataConfig
    reward: RewardConfig = RewardConfig()
    reward_model: RewardModelConfig = RewardModelConfig()
    judge: JudgeConfig = JudgeConfig()
    rollout: RolloutConfig = RolloutConfig()
    tools: ToolsConfig = ToolsConfig()
    eval: EvalConfig = EvalConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    critic: CriticConfig = CriticConfig()
    dpo: DpoConfig = DpoConfig()
    optim: OptimConfig = OptimConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cluster: ClusterConfig = ClusterConfig()
    sync: SyncConfig = SyncConfig()
    tracking: TrackingConfig = TrackingConfig()
    verl: VerlConfig = VerlConfig()
    recipe: Text | None = None
    """The settings of a [known algorithm](algorithms.md#recipes), under all others. Its name can
    also stand in for the config file."""
    output_dir: Text | None = None
    """The [run folder](run-folder.md). Default: `runs/MODEL-DATA`,
    [numbered](checkpoints.md#runs-without-an-output_dir) for other settings."""
    # These two are no keys: `load_config` sets them.
    command: Command = Field("train", exclude=True)
    unused: tuple[str, ...] = Field((), exclude=True)  # keys that were given, and left out for it

    def get(self, key: str) -> Any:
        """The value of a dotted key."""
        return attrgetter(key)(self)

    def changed(self, values: Mapping[str, Any]) -> "Config":
        """A copy with other values for some dotted keys, which are not checked."""
        sections: dict[str, Any] = {}
        for key, value in values.items():
            name, _, field = key.partition(".")
            old = sections.get(name, getattr(self, name))
            sections[name] = old.model_copy(update={field: value}) if field else value
        return self.model_copy(update=sections)

    def uses(self, key: str) -> bool:
        """Whether the command reads this key or section."""
        return not why_unused(self.command, key)

    @property
    def trains(self) -> bool:
        return self.uses("optim")

    @property
    def has_reward(self) -> bool:
        is_given = self.rollout.env_kind == "reasoning_gym"
        return bool(self.reward.functions or self.reward_model.path or self.judge.url or is_given)

    @property
    def has_agent(self) -> bool:
        """Whether there is an agent of the user's or an environment's, which may give a reward."""
        is_given = self.rollout.env_kind not in (None, "reasoning_gym")
        return bool(self.rollout.agent or self.data.agent_key or is_given)

    @property
    def is_scored(self) -> bool:
        return self.has_reward or self.has_agent

    @property
    def importance(self) -> Literal["none", "token", "sequence"]:
        """`algorithm.importance`, with `auto` decided."""
        algorithm = self.algorithm
        if algorithm.importance != "auto":
            return algorithm.importance
        if algorithm.bypass:
            return "sequence" if algorithm.bypass == "reinforce" else "none"
        # An engine has kernels of its own, so even fresh weights give it other numbers.
        return "token" if self.rollout.max_lag or self.rollout.engine != "native" else "none"
