"""The plan of a session: all that can be read, checked and worked out before a worker starts."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch
from transformers import PreTrainedModel

from baton.agents import Agents
from baton.choices import ReferenceReader
from baton.config import Config
from baton.config.models import ADAPTER_CONFIG
from baton.engines import check_engine, check_takes_images
from baton.environments.base import Environment
from baton.environments.limit import EpisodeLimit
from baton.environments.opening import open_environment, with_rows
from baton.errors import ConfigError, DataError
from baton.model import ModelSource
from baton.model.configs import context_tokens
from baton.plan.algorithm import Algorithm
from baton.plan.models import AuxModels, find_aux_models
from baton.records import Prompt, TokenIds
from baton.rewards.scorer import Scorer
from baton.sync.config import CheckpointEngineConfig, SyncBackend

logger = logging.getLogger(__name__)

DEFAULT_RESPONSE_TOKENS = 512
DEFAULT_PROMPTS_PER_STEP = 8

MakeScorer = Callable[[Config], Scorer]


class Checked(NamedTuple):
    """What checking the prompts has found out, and a rollout worker would not from its own."""

    has_turns: bool
    prompt_room: int
    references: ReferenceReader | None


@dataclass(frozen=True, slots=True)
class Generation:
    """What plays and scores episodes, and how the samplers get their weights."""

    scorer: Scorer
    agents: Agents
    sync: CheckpointEngineConfig
    make_scorer: MakeScorer
    needs_reward: bool
    environment: Environment | None
    limit: EpisodeLimit

    @classmethod
    def open(
        cls, config: Config, stack: ExitStack, make_scorer: MakeScorer, *, needs_reward: bool
    ) -> Self:
        """The rewards' workers and the tools' servers run until `stack` is closed."""
        if environment := open_environment(config, stack):
            config = environment.playing(config)
        scorer = stack.enter_context(make_scorer(config))
        agents = stack.enter_context(Agents(config, needs_reward=needs_reward))
        if config.rollout.engine != "native":
            check_engine(config.rollout.engine, runs_here=not config.cluster.device_gb)
        section = config.sync
        try:
            sync = CheckpointEngineConfig(
                section.backend, section.bucket_mb, section.engine_kwargs, section.delta_mb
            )
            SyncBackend(sync)  # checks it now, and not once the weights are loaded
        except ConfigError as error:
            raise ConfigError(f"Check sync.backend and sync.engine_kwargs. {error}") from None
        limit = EpisodeLimit(config.rollout.max_episodes)
        return cls(scorer, agents, sync, make_scorer, needs_reward, environment, limit)

    def with_rows(self, config: Config) -> Config:
        """For reading the prompts: `config` with those of any environment."""
        return with_rows(config, self.environment)

    def playing(self, config: Config) -> Config:
        """For a rollout worker: `config` with the agent and the reward of any environment."""
        return self.environment.playing(config) if self.environment else config

    @property
    def checked(self) -> Checked:
        functions = self.scorer.functions
        references = functions.references if functions else None
        return Checked(self.agents.has_turns, self.agents.prompt_room, references)

    def adopt(self, checked: Checked, source: ModelSource) -> None:
        """Be ready to play, as if this process had checked the prompts."""
        self.agents.get_ready(source, checked.has_turns, checked.prompt_room)
        if self.scorer.functions and checked.references:
            self.scorer.functions.references = checked.references

    def check_images(self, config: Config, source: ModelSource, prompts: list[Prompt]) -> None:
        if any(prompt.images for prompt in prompts):
            check_takes_images(config.rollout.engine, source, config.rollout.engine_kwargs)


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """What the data adds to the config's sizes, for planning memory."""

    longest_prompt: int  # in tokens; where nothing is sampled, the longest whole row
    prompt_room: int = 0  # the longest that a sampler may get, since an agent can write its own
    val_prompts: int = 0
    sequences_per_row: int = 1
    has_turns: bool = False
    has_images: bool = False  # whether the model takes them, and some may come
    shortest_prompt: TokenIds = ()


@dataclass(frozen=True, slots=True)
class Plan:
    config: Config  # with its sizes filled in
    source: ModelSource
    skeleton: PreTrainedModel  # the policy without weights, for its shapes
    aux: AuxModels
    workload: Workload
    algorithm: Algorithm | None  # None where nothing is trained
    generation: Generation | None  # None where nothing is sampled

    @classmethod
    def of(
        cls,
        config: Config,
        source: ModelSource,
        workload: Workload,
        algorithm: Algorithm | None,
        generation: Generation | None,
        trained_tokens: int,
    ) -> Self:
        """`trained_tokens` is the longest sequence that a model beside the policy must read."""
        skeleton = source.skeleton()
        has_critic = algorithm is not None and algorithm.has_critic
        has_reference = algorithm is not None and algorithm.has_reference
        aux = find_aux_models(
            config,
            source,
            skeleton,
            trained_tokens,
            has_critic=has_critic,
            has_reference=has_reference,
        )
        return cls(config, source, skeleton, aux, workload, algorithm, generation)

    @property
    def steps(self) -> int:
        return self.config.train.steps or 0

    @property
    def prompts_per_step(self) -> int:
        return self.config.train.prompts_per_step or DEFAULT_PROMPTS_PER_STEP

    @property
    def max_response_tokens(self) -> int:
        return self.config.rollout.max_response_tokens or 0

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.skeleton.parameters())

    @property
    def offloads(self) -> bool:
        return self.config.train.offload and self.config.cluster.colocate

    @property
    def samplers(self) -> int:
        cluster = self.config.cluster
        colocated = cluster.trainers // self.config.rollout.tensor_parallel
        return colocated if cluster.colocate else cluster.samplers

    @property
    def devices(self) -> dict[str, int]:
        """How many the session takes, by the key that asks for them."""
        cluster, model = self.config.cluster, self.config.reward_model
        samplers = 0 if cluster.colocate else cluster.samplers
        return {
            "cluster.trainers": cluster.trainers,
            "cluster.samplers": samplers * self.config.rollout.tensor_parallel,
            "reward_model.workers": model.workers if model.path else 0,
        }


def open_policy(config: Config) -> tuple[Config, ModelSource]:
    """The policy's files, and a config whose dtype does not round a merged adapter away."""
    source, adapter = ModelSource.open(config.model), Path(config.model.path, "adapter")
    if (adapter / ADAPTER_CONFIG).exists() and source.config.dtype == torch.float32:
        faster = f"model.path={adapter} computes the same in bfloat16"
    elif source.adapter and not config.trains and config.rollout.engine != "native":
        faster = "rollout.engine=native takes it unmerged, in bfloat16"
    else:
        return config, source
    if config.model.dtype != "auto":
        return config, source
    logger.info("An adapter that is merged needs float32. On a GPU, %s, and is faster.", faster)
    return config.changed({"model.dtype": "float32"}), source


def with_response_limit(config: Config, source: ModelSource) -> tuple[Config, int | None]:
    """Fills in `rollout.max_response_tokens`, and gives the longest prompt that fits beside it."""
    context = context_tokens(source.config)
    response = config.rollout.max_response_tokens or min(
        DEFAULT_RESPONSE_TOKENS, (context or 2 * DEFAULT_RESPONSE_TOKENS) // 2
    )
    if context and response >= context:
        raise ConfigError(
            f"rollout.max_response_tokens is {response}, which leaves no room for a prompt in the "
            f"model's context of {context} tokens. Lower it."
        )
    if not source.stop_ids:
        logger.warning("The model names no end-of-sequence id, so every response is cut off.")
    room = context - response if context else None
    return config.changed({"rollout.max_response_tokens": response}), room


def with_steps(config: Config, steps: int) -> Config:
    """Epochs and the warm-up ratio become steps for good, so that more steps extend a run."""
    warmup = config.optim.warmup_steps or int(config.optim.warmup_ratio * steps)
    lengths = {"train.steps": steps, "train.epochs": None}
    if "warmup_ratio" in (own := config.critic.optim):
        optim = config.critic.optimizer(config.optim)
        own = {name: value for name, value in own.items() if name != "warmup_ratio"}
        own["warmup_steps"] = optim.warmup_steps or int(optim.warmup_ratio * steps)
        config = config.changed({"critic.optim": own})
    return config.changed(lengths | {"optim.warmup_steps": warmup, "optim.warmup_ratio": 0.0})


def check_embedded(rows: Iterable[tuple[str, Sequence[int]]], source: ModelSource) -> None:
    """Refuse a token that the tokenizer has and the model lacks. `rows` are origins with ids."""
    vocab_size = source.config.get_text_config(decoder=True).vocab_size
    for origin, ids in rows if source.token_count > vocab_size else ():
        if max(ids) >= vocab_size:
            raise DataError(
                f"The row at {origin} has token {max(ids)}, but the model has only {vocab_size} "
                "embeddings. Save the model with its own tokenizer."
            )
