"""All that can be read, checked and worked out before any worker starts."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from baton.checkpoint.places import Place, place_of
from baton.config import Config
from baton.config.checks import idle_settings
from baton.config.schema import SyncConfig
from baton.data import load_prompts
from baton.errors import ConfigError, DataError
from baton.model import ModelSource
from baton.model.architectures import context_tokens
from baton.records import Prompt
from baton.rewards import Scorer
from baton.sampler.engines import check_engine
from baton.sync.config import Backend, CheckpointEngineConfig

logger = logging.getLogger(__name__)

DEFAULT_RESPONSE_TOKENS = 512
DEFAULT_PROMPTS_PER_STEP = 8


@dataclass(frozen=True, slots=True)
class Plan:
    config: Config  # with the sizes below filled in
    steps: int
    prompts_per_step: int
    max_response_tokens: int
    sync: CheckpointEngineConfig
    source: ModelSource
    skeleton: PreTrainedModel  # for its shapes
    parameters: int
    train: Sequence[Prompt]
    val: Sequence[Prompt]
    dropped: int

    @property
    def longest_prompt(self) -> int:
        return max(len(prompt.token_ids) for prompt in (*self.train, *self.val))

    @property
    def offloads(self) -> bool:
        return self.config.train.offload and self.config.cluster.colocate

    @property
    def samplers(self) -> int:
        cluster = self.config.cluster
        colocated = cluster.trainers // self.config.rollout.tensor_parallel
        return colocated if cluster.colocate else cluster.samplers

    @property
    def checkpoint_dir(self) -> Place:
        return place_of(self.config.checkpoint.dir or output_dir(self.config) / "checkpoints")


def output_dir(config: Config) -> Path:
    """`output_dir`, or else a name that the same command always gives."""
    if config.output_dir:
        return Path(config.output_dir)
    first = config.data.train
    if isinstance(first, list):
        first = first[0] if first and isinstance(first[0], str) else "rows"
    name = f"{Path(config.model.path).name}-{Path(first).stem}"
    return Path("runs", re.sub(r"[^\w.-]+", "_", name)).absolute()


def make_plan(config: Config, scorer: Scorer) -> Plan:
    if Path(config.checkpoint.dir or "/").is_relative_to(output_dir(config) / "model"):
        raise ConfigError(
            f"checkpoint.dir is {config.checkpoint.dir}, which the final model replaces. Name "
            "another folder."
        )
    if config.rollout.engine != "native":
        check_engine(config.rollout.engine)
    sync, source = _sync(config.sync), ModelSource.open(config.model)
    context = context_tokens(source.config)
    response = config.rollout.max_response_tokens or min(
        DEFAULT_RESPONSE_TOKENS, (context or 2 * DEFAULT_RESPONSE_TOKENS) // 2
    )
    if context and response >= context:
        raise ConfigError(
            f"rollout.max_response_tokens is {response}, which leaves no room for a prompt in the "
            f"model's context of {context} tokens. Lower it."
        )
    limit = config.data.max_prompt_tokens or (context - response if context else None)
    train = load_prompts(config.data.train, config.data, source.tokenizer, limit, "data.train")
    val = None
    if config.data.val is not None:
        val = load_prompts(config.data.val, config.data, source.tokenizer, limit, "data.val")
    prompts = [*train.prompts, *(val.prompts if val else [])]
    _check_fit(prompts, source, response, context)
    scorer.check(prompts)

    per_step = _prompts_per_step(config, len(train.prompts), train.dropped)
    steps = config.train.steps or len(train.prompts) // per_step
    filled = {
        "rollout": config.rollout.model_copy(update={"max_response_tokens": response}),
        "train": config.train.model_copy(update={"steps": steps, "prompts_per_step": per_step}),
        "output_dir": str(output_dir(config)),
    }
    config = config.model_copy(update=filled)
    for sentence in idle_settings(config):
        logger.warning(sentence)
    if not source.stop_ids:
        logger.warning("The model names no end-of-sequence id, so every response is cut off.")
    skeleton = source.skeleton()
    return Plan(
        config=config,
        steps=steps,
        prompts_per_step=per_step,
        max_response_tokens=response,
        sync=sync,
        source=source,
        skeleton=skeleton,
        parameters=sum(parameter.numel() for parameter in skeleton.parameters()),
        train=train.prompts,
        val=val.prompts if val else [],
        dropped=train.dropped + (val.dropped if val else 0),
    )


def _sync(config: SyncConfig) -> CheckpointEngineConfig:
    try:
        sync = CheckpointEngineConfig(config.backend, config.bucket_mb, config.engine_kwargs)
        Backend(sync)  # checks it now, and not once the weights are loaded
    except ConfigError as error:
        raise ConfigError(f"Check sync.backend and sync.engine_kwargs. {error}") from None
    return sync


def _check_fit(
    prompts: Sequence[Prompt], source: ModelSource, response: int, context: int | None
) -> None:
    vocab_size = source.config.get_text_config(decoder=True).vocab_size
    for prompt in prompts:
        if context and len(prompt.token_ids) + response > context:
            raise ConfigError(
                f"The prompt at {prompt.origin} has {len(prompt.token_ids)} tokens, which with "
                f"rollout.max_response_tokens ({response}) exceeds the model's context of "
                f"{context}. Set data.max_prompt_tokens to {context - response} or less."
            )
        if source.token_count > vocab_size and max(prompt.token_ids) >= vocab_size:
            raise DataError(
                f"The prompt at {prompt.origin} has token {max(prompt.token_ids)}, but the model "
                f"has only {vocab_size} embeddings. Save the model with its own tokenizer."
            )


def _prompts_per_step(config: Config, rows: int, dropped: int) -> int:
    updates = config.train.updates_per_step
    default = updates * max(min(DEFAULT_PROMPTS_PER_STEP, rows) // updates, 1)
    size = config.train.prompts_per_step or default
    if size > rows:
        key = "prompts_per_step" if config.train.prompts_per_step else "updates_per_step"
        raise DataError(
            f"A step takes {size} prompts, but data.train has only {rows} ({dropped} more were "
            f"too long). Lower train.{key}, or add rows."
        )
    return size
