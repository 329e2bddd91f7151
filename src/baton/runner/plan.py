"""All that can be read, checked and worked out before any worker starts."""

import logging
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from baton.agents import Agents
from baton.checkpoint.storage import StoragePath, storage_path
from baton.config import Config, DataSource
from baton.config.checks import idle_settings
from baton.config.models import ADAPTER_CONFIG
from baton.config.schema import SyncConfig
from baton.data import Conversation, PromptSet, load_prompts
from baton.data.columns import fold, unread_columns
from baton.engines import check_engine
from baton.errors import ConfigError, DataError
from baton.model import ModelSource
from baton.model.architectures import context_tokens
from baton.records import Prompt
from baton.rewards.scorer import Scorer
from baton.runner.companions import Companions, find_companions
from baton.runner.method import Method, make_method
from baton.sync.config import CheckpointEngineConfig, SyncBackend
from baton.tracking.folders import read_info

logger = logging.getLogger(__name__)

DEFAULT_RESPONSE_TOKENS = 512
DEFAULT_PROMPTS_PER_STEP = 8
WHOLE_EPOCHS = "whole_epochs"  # among a run's stored settings


@dataclass(frozen=True, slots=True)
class Plan:
    config: Config  # with the sizes below filled in
    steps: int
    prompts_per_step: int
    max_response_tokens: int
    sync: CheckpointEngineConfig
    source: ModelSource
    skeleton: PreTrainedModel  # for its shapes
    train: Sequence[Prompt]
    val: Sequence[Prompt]
    dropped: int
    method: Method
    companions: Companions
    unread: Sequence[str] = ()  # the columns that nothing reads
    agents: Agents | None = None
    fingerprints: dict[str, Any] = field(default_factory=dict)  # filled when first asked for
    # `baton sft` has these in place of prompts.
    train_conversations: Sequence[Conversation] = ()
    val_conversations: Sequence[Conversation] = ()

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.skeleton.parameters())

    @property
    def longest_prompt(self) -> int:
        if self.train_conversations:
            return max(row.length for row in (*self.train_conversations, *self.val_conversations))
        return max(len(prompt.token_ids) for prompt in (*self.train, *self.val))

    @property
    def prompt_room(self) -> int:
        """The longest prompt that a sampler may get, since an agent can write its own."""
        return self.agents.prompt_room if self.agents else self.longest_prompt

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
        """How many the run takes, by the key that asks for them."""
        cluster, model = self.config.cluster, self.config.reward_model
        samplers = 0 if cluster.colocate else cluster.samplers
        return {
            "cluster.trainers": cluster.trainers,
            "cluster.samplers": samplers * self.config.rollout.tensor_parallel,
            "reward_model.workers": model.workers if model.path else 0,
        }

    @property
    def checkpoint_dir(self) -> StoragePath:
        return storage_path(self.config.checkpoint.dir or output_dir(self.config) / "checkpoints")


def output_dir(config: Config) -> Path:
    """`output_dir`, or else the folder of the first run of this model and data."""
    if config.output_dir:
        return Path(config.output_dir)
    if config.command == "eval":
        return Path("runs").absolute()
    name = _name(Path(config.model.path).name, config.data.train)
    return Path("runs", f"{name}-sft" if config.command == "sft" else name).absolute()


def eval_dir(config: Config) -> Path:
    """Below `output_dir`, which may be a run's, or that of a run that has yet to start."""
    model = Path(config.model.path)
    name = model.parent.name if model.name == "model" else model.name
    if model.parent.name == "checkpoints":
        name = f"{model.parent.parent.name}-{name}"
    return output_dir(config) / "eval" / _name(name, config.data.val)


def _name(model: str, data: DataSource | None) -> str:
    first = data[0] if isinstance(data, list) and data else data
    return re.sub(
        r"[^\w.-]+", "_", f"{model}-{Path(first).stem if isinstance(first, str) else 'rows'}"
    )


def make_plan(config: Config, scorer: Scorer, agents: Agents) -> Plan:
    """For `baton train`, and for `baton eval`, whose one step samples all of `data.val`."""
    check_places(config)
    if config.rollout.engine != "native":
        check_engine(config.rollout.engine, runs_here=not config.cluster.device_gb)
    sync, source = _sync(config.sync), ModelSource.open(config.model)
    config, context = with_exact_dtype(config, source), context_tokens(source.config)
    response = config.rollout.max_response_tokens or min(
        DEFAULT_RESPONSE_TOKENS, (context or 2 * DEFAULT_RESPONSE_TOKENS) // 2
    )
    if context and response >= context:
        raise ConfigError(
            f"rollout.max_response_tokens is {response}, which leaves no room for a prompt in the "
            f"model's context of {context} tokens. Lower it."
        )
    limit = config.data.max_prompt_tokens or (context - response if context else None)
    train, val = (
        PromptSet([], 0)
        if files is None
        else load_prompts(files, config.data, source.tokenizer, limit, key, agents.tools_for)
        for key, files in (("data.train", config.data.train), ("data.val", config.data.val))
    )
    prompts = [*train.prompts, *val.prompts]
    _check_fit(prompts, response, context)
    check_embedded(((prompt.origin, prompt.token_ids) for prompt in prompts), source)
    scorer.check(prompts)
    agents.prepare(source, prompts, context - response if context else None)

    rollout = config.rollout.model_copy(update={"max_response_tokens": response})
    if config.command == "eval":
        config, rollout = _unsharded(config), config.eval.sampling(rollout)
        per_step, steps = len(val.prompts), 1
    else:
        rows = len(train.prompts)
        per_step = prompts_per_step(config, rows, train.dropped, DEFAULT_PROMPTS_PER_STEP)
        steps = run_length(config, rows, per_step)
    config = filled_in(config.model_copy(update={"rollout": rollout}), steps, per_step)
    if not source.stop_ids:
        logger.warning("The model names no end-of-sequence id, so every response is cut off.")
    skeleton = source.skeleton()
    method = make_method(config, scorer.weights)
    tokens = max(len(prompt.token_ids) for prompt in train.prompts or prompts) + response
    return Plan(
        config=config,
        steps=steps,
        prompts_per_step=per_step,
        max_response_tokens=response,
        sync=sync,
        source=source,
        skeleton=skeleton,
        train=train.prompts,
        val=val.prompts,
        dropped=train.dropped + val.dropped,
        method=method,
        unread=_unread(prompts, scorer.columns | agents.columns),
        agents=agents,
        companions=find_companions(config, source, skeleton, method.has_critic, tokens),
    )


def _unread(prompts: Sequence[Prompt], named: set[str]) -> list[str]:
    """`named` are the arguments of rewards, agents and tools."""
    folded = {fold(name) for name in named}
    found = (unread_columns(prompt.columns, prompt.read | folded) for prompt in prompts)
    return list(dict.fromkeys(chain.from_iterable(found)))


def run_length(config: Config, rows: int, per_step: int) -> int:
    epoch = Fraction(rows, per_step)
    if config.verl.drop_last or has_whole_epochs(config):
        return config.train.length(math.ceil(epoch) if config.command == "sft" else int(epoch))
    return config.train.length(epoch)


def in_folder(plan: Plan, given: Config, folder: Path) -> Plan:
    """The plan of a run that named no folder. `given` is its config as it was given."""
    given = given.model_copy(update={"output_dir": str(folder)})
    steps = run_length(given, len(plan.train or plan.train_conversations), plan.prompts_per_step)
    unsized = plan.config.model_copy(update={"optim": given.optim, "output_dir": str(folder)})
    return replace(plan, steps=steps, config=filled_in(unsized, steps, plan.prompts_per_step))


def with_exact_dtype(config: Config, source: ModelSource) -> Config:
    """`auto` does not round away a change that an adapter has learned and that is merged."""
    model = config.model
    adapter = Path(model.path, "adapter")
    if (adapter / ADAPTER_CONFIG).exists() and source.config.dtype == torch.float32:
        faster = f"model.path={adapter} computes the same in bfloat16"
    elif source.adapter and config.command == "eval" and config.rollout.engine != "native":
        faster = "rollout.engine=native takes it unmerged, in bfloat16"
    else:
        return config
    if model.dtype != "auto":
        return config
    logger.info("An adapter that is merged needs float32. On a GPU, %s, and is faster.", faster)
    return config.model_copy(update={"model": model.model_copy(update={"dtype": "float32"})})


def has_whole_epochs(config: Config) -> bool:
    """A run keeps its length, and an earlier baton's rounded each epoch to whole steps."""
    with suppress(OSError):  # opening the folder reports that
        info = read_info(output_dir(config))
        return bool(info.get("saved_step") and info["settings"].get(WHOLE_EPOCHS, True))
    return False


def check_places(config: Config) -> None:
    if Path(config.checkpoint.dir or "/").is_relative_to(output_dir(config) / "model"):
        raise ConfigError(
            f"checkpoint.dir is {config.checkpoint.dir}, which the final model replaces. Name "
            "another folder."
        )


def filled_in(config: Config, steps: int, per_step: int) -> Config:
    """Also warns of the settings that have no effect, which only the filled-in sizes show."""
    # Epochs and the ratio become steps for good, so that raising train.steps extends a run.
    sizes = {"steps": steps, "epochs": None, "prompts_per_step": per_step}
    warmup = config.optim.warmup_steps or int(config.optim.warmup_ratio * steps)
    train = config.train.model_copy(update=sizes)
    optim = config.optim.model_copy(update={"warmup_steps": warmup, "warmup_ratio": 0.0})
    folder = str(output_dir(config))
    config = config.model_copy(update={"train": train, "optim": optim, "output_dir": folder})
    for sentence in idle_settings(config):
        logger.warning(sentence)
    return config


def _unsharded(config: Config) -> Config:
    """A colocated native sampler needs a whole copy, so shards would only add to it."""
    cluster = config.cluster
    if cluster.colocate and config.rollout.engine == "native" and not cluster.shard_size:
        return config.model_copy(update={"cluster": cluster.model_copy(update={"shard_size": 1})})
    return config


def _sync(config: SyncConfig) -> CheckpointEngineConfig:
    try:
        sync = CheckpointEngineConfig(config.backend, config.bucket_mb, config.engine_kwargs)
        SyncBackend(sync)  # checks it now, and not once the weights are loaded
    except ConfigError as error:
        raise ConfigError(f"Check sync.backend and sync.engine_kwargs. {error}") from None
    return sync


def _check_fit(prompts: Sequence[Prompt], response: int, context: int | None) -> None:
    for prompt in prompts:
        if context and len(prompt.token_ids) + response > context:
            raise ConfigError(
                f"The prompt at {prompt.origin} has {len(prompt.token_ids)} tokens, which with "
                f"rollout.max_response_tokens ({response}) exceeds the model's context of "
                f"{context}. Set data.max_prompt_tokens to {context - response} or less."
            )


def check_embedded(rows: Iterable[tuple[str, Sequence[int]]], source: ModelSource) -> None:
    """`rows` are origins with their ids."""
    vocab_size = source.config.get_text_config(decoder=True).vocab_size
    for origin, ids in rows if source.token_count > vocab_size else ():
        if max(ids) >= vocab_size:
            raise DataError(
                f"The row at {origin} has token {max(ids)}, but the model has only {vocab_size} "
                "embeddings. Save the model with its own tokenizer."
            )


def prompts_per_step(config: Config, rows: int, dropped: int, usual: int) -> int:
    updates = config.train.updates_per_step
    default = updates * max(min(usual, rows) // updates, 1)
    size = config.train.prompts_per_step or default
    if size > rows:
        key = "prompts_per_step" if config.train.prompts_per_step else "updates_per_step"
        raise DataError(
            f"A step takes {size} prompts, but data.train has only {rows} ({dropped} more were "
            f"too long). Lower train.{key}, or add rows."
        )
    return size
