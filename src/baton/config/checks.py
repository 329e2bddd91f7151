"""Settings that are each valid, but senseless together or without effect."""

import re
from collections.abc import Iterator
from typing import Any

from baton.config.algorithm import brought_defaults
from baton.config.algorithm_checks import check_algorithm, idle_cases
from baton.config.commands import why_unused
from baton.config.fields import REDACTED
from baton.config.schema import ClusterConfig, Config, EvalConfig
from baton.errors import ConfigError


def check(config: Config) -> None:
    _check_secrets(config)
    _check_cluster(config.cluster)
    _check_samplers(config)
    _check_eval(config.eval)
    check_algorithm(config)
    rollout, train = config.rollout, config.train
    if rollout.temperature == 0 or rollout.top_k == 1:
        key, fix = ("top_k is 1", "2 or more") if rollout.top_k == 1 else ("temperature is 0", "1")
        raise ConfigError(
            f"rollout.{key}, so a prompt's responses would all be the same and nothing would be "
            f"learnt. Set it to {fix}. Validation follows the keys of eval."
        )
    if config.optim.warmup_steps and config.optim.warmup_ratio:
        raise ConfigError("optim.warmup_steps and optim.warmup_ratio are both set. Keep one.")
    if train.prompts_per_step and train.prompts_per_step % train.updates_per_step:
        raise ConfigError(
            f"train.prompts_per_step ({train.prompts_per_step}) does not split evenly into "
            f"train.updates_per_step ({train.updates_per_step}). Make it a multiple."
        )


def _check_secrets(config: Config) -> None:
    settings = config.model_dump(exclude={"data": {"train", "val"}})
    if keys := list(_redacted_keys(settings)):
        raise ConfigError(
            f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} {REDACTED} in place of a "
            f"secret, which a run leaves out of its config.yaml. Add {keys[0]}=... to the command."
        )
    for name in ("dir", "resume"):
        if re.search(r"://[^/:@]*:[^/]*@", getattr(config.checkpoint, name) or ""):
            raise ConfigError(
                f"checkpoint.{name} has a password, and would be written to every worker's log "
                "with it. Remove that, and give it through the storage's own variables or files, "
                "such as AWS_SECRET_ACCESS_KEY or FSSPEC_SFTP_PASSWORD."
            )


def _redacted_keys(settings: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, dict) and f"{prefix}{name}" != "tools.use":  # that is given whole
            yield from _redacted_keys(value, f"{prefix}{name}.")
        elif isinstance(value, str | list | dict) and REDACTED in str(value):
            yield f"{prefix}{name}"


def _check_eval(section: EvalConfig) -> None:
    if section.samples > 1 and (section.temperature == 0 or section.top_k == 1):
        key = "top_k is 1" if section.top_k == 1 else "temperature is 0"
        raise ConfigError(
            f"eval.{key}, so a prompt's {section.samples} responses would all be the same. Remove "
            "it, or set eval.samples=1."
        )


def _check_cluster(cluster: ClusterConfig) -> None:
    trainers = cluster.trainers
    if trainers > 1 and cluster.runtime == "local":
        raise ConfigError(
            f"cluster.trainers is {trainers}, but the local runtime is one process. Set "
            "cluster.runtime=ray."
        )
    if cluster.shard_size and trainers % cluster.shard_size:
        sizes = ", ".join(str(size) for size in range(1, trainers + 1) if trainers % size == 0)
        raise ConfigError(
            f"cluster.shard_size ({cluster.shard_size}) does not divide cluster.trainers "
            f"({trainers}). Set it to one of {sizes}, or remove it."
        )


def _check_samplers(config: Config) -> None:
    cluster, size, backend = config.cluster, config.rollout.tensor_parallel, config.sync.backend
    if size > 1 and config.rollout.engine == "native":
        raise ConfigError(
            f"rollout.tensor_parallel is {size}, but the native sampler uses one device. Remove "
            "it, or set rollout.engine."
        )
    if not cluster.colocate:
        if cluster.runtime == "local":
            raise ConfigError(
                "cluster.colocate is false, but the local runtime is one process. Set "
                "cluster.runtime=ray."
            )
        if backend == "naive":
            raise ConfigError(
                "sync.backend is naive, which needs cluster.colocate=true. Set it to auto."
            )
    elif cluster.trainers % size:
        raise ConfigError(
            f"rollout.tensor_parallel ({size}) does not divide cluster.trainers "
            f"({cluster.trainers}), whose devices the samplers share. Change one of them."
        )
    elif cluster.samplers not in (1, cluster.trainers // size):
        raise ConfigError(
            f"cluster.samplers is {cluster.samplers}, but the samplers share the devices of the "
            f"{cluster.trainers} trainers. Remove it, or set cluster.colocate=false."
        )
    elif backend not in ("auto", "naive"):
        raise ConfigError(
            f"sync.backend is {backend}, but colocated samplers get their weights in process. "
            "Remove it, or set cluster.colocate=false."
        )


def idle_settings(config: Config) -> Iterator[str]:
    """A sentence for each changed setting that has no effect, given the others."""
    is_local, no_lora = config.cluster.runtime == "local", not config.model.lora_rank
    in_place = config.cluster.trainers == 1 and config.rollout.engine == "native"
    is_greedy = not config.eval.sampling(config.rollout).temperature
    has_agent = config.has_agent or config.tools.use
    never_overlaps = config.cluster.colocate or config.rollout.max_lag > 0
    for key in config.unused:
        yield f"{key} has no effect, because {why_unused(config.command, key)}."
    cases = [
        *((key, is_idle, reason) for keys, is_idle, reason in idle_cases(config) for key in keys),
        *(
            (key, not has_agent, "there is no rollout.agent or tools.use")
            for key in ("rollout.max_turns", "rollout.agent_timeout_s", "tools.format")
        ),
        *(
            (f"tools.{name}", not config.tools.use, "there is no tools.use")
            for name in type(config.tools).model_fields
            if name != "format"
        ),
        ("data.prompt_key", bool(config.data.prompt_template), "data.prompt_template is set"),
        ("model.lora_alpha", no_lora, "there is no model.lora_rank"),
        ("model.lora_targets", no_lora, "there is no model.lora_rank"),
        ("rollout.engine_kwargs", config.rollout.engine == "native", "rollout.engine is native"),
        ("train.offload", not config.cluster.colocate, "no sampler needs the trainers' devices"),
        ("train.overlap", never_overlaps, "only separate samplers without a lag overlap"),
        ("optim.betas", config.optim.name != "adamw", "optim.name is not adamw"),
        ("optim.min_lr_ratio", config.optim.schedule != "cosine", "optim.schedule is not cosine"),
        ("train.eval_every", config.data.val is None, "there is no data.val"),
        ("train.eval_at_start", config.data.val is None, "there is no data.val"),
        *(
            (f"eval.{name}", config.data.val is None, "there is no data.val")
            for name in EvalConfig.model_fields
        ),
        *(
            (key, is_greedy, "responses are greedy without eval.samples or eval.temperature")
            for key in ("eval.top_p", "eval.top_k")
            if config.data.val is not None
        ),
        ("reward.timeout_s", config.reward.workers == 0, "reward.workers=0 cannot stop a call"),
        ("verl.reward_manager", not config.reward.functions, "there is no reward.function"),
        ("verl.overlong_per_token", not config.verl.reward_manager, "there is no reward manager"),
        ("verl.overlong_after", not config.verl.overlong_per_token, "a token costs nothing"),
        *(
            (f"tracking.{name}", not config.tracking.backends, "there is no tracking.backends")
            for name in type(config.tracking).model_fields
        ),
        ("cluster.address", is_local, "cluster.runtime is not ray"),
        ("cluster.timeout_s", is_local and in_place, "all runs in one process"),
        ("cluster.max_restarts", is_local, "cluster.runtime is not ray"),
        ("sync.bucket_mb", in_place and config.cluster.colocate, "no weights are copied"),
        ("sync.engine_kwargs", config.cluster.colocate, "cluster.colocate is true"),
    ]
    for key, is_idle, reason in cases:
        if is_idle and is_changed(config, key):
            yield f"{key} has no effect, because {reason}."
    if config.train.steps and config.optim.warmup_steps > config.train.steps:
        yield "optim.lr is never reached, because optim.warmup_steps exceeds train.steps."


def is_changed(config: Config, key: str) -> bool:
    """Whether a setting differs from its default, given the choices that bring their own."""
    values = {
        f"{name}.{field}": value
        for name in ("model", "algorithm")
        for field, value in getattr(config, name)
    }
    name, _, field = key.partition(".")
    section = getattr(config, name)
    default = brought_defaults(values).get(key, type(section).model_fields[field].default)
    return bool(getattr(section, field) != default)
