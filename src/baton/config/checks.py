"""Checks across config keys: settings that are each valid, but senseless together."""

import json
import re
from collections.abc import Iterator
from operator import attrgetter
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from baton.config.data_values import entries_of
from baton.config.schema import Config
from baton.config.sections.algorithm import (
    ADVANTAGES,
    LOSSES,
    WITHOUT_GROUPS,
    AlgorithmConfig,
    OptimConfig,
)
from baton.config.sections.cluster import ClusterConfig
from baton.config.sections.rewards import JudgeConfig
from baton.config.sections.rollout import EvalConfig
from baton.errors import ConfigError, suggestion
from baton.support.callables import is_user_code
from baton.support.secrets import REDACTED

_PLAYING = "rollout.agent data.agent_key tools.use reward.function reward_model.path judge.url"
# Each kind of environment, with the keys whose work it does itself.
_ENVIRONMENTS = {
    "openenv": _PLAYING,
    "reasoning_gym": "",
    "verifiers": f"{_PLAYING} data.system_prompt data.prompt_template",
}
_OTHER_NAMES = {
    "vanilla": "ppo",
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
    "reinforce++": "reinforce_plus_plus",
}


def check(config: Config) -> None:
    """Raise ConfigError for the first settings that make no sense together."""
    _check_secrets(config)
    _check_environment(config)
    _check_data(config)
    _check_cluster(config.cluster)
    _check_samplers(config)
    _check_rollout_workers(config)
    _check_eval(config.eval)
    _check_reward(config)
    _check_judge(config.judge)
    check_algorithm(config)
    _check_critic(config)
    rollout, train = config.rollout, config.train
    if (rollout.temperature == 0 or rollout.top_k == 1) and config.uses("algorithm.advantage"):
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


def _check_environment(config: Config) -> None:
    if not (env := config.rollout.env):
        return
    kind, _, name = env.partition(":")
    if kind not in _ENVIRONMENTS or not name:
        nearest = "" if kind in _ENVIRONMENTS else suggestion(kind.lower(), _ENVIRONMENTS)
        raise ConfigError(
            f"rollout.env is {env}, which names no environment.{nearest} Write "
            "reasoning_gym:TASK, openenv:URL or verifiers:TASKSET."
        )
    for key in _ENVIRONMENTS[kind].split():
        if attrgetter(key)(config):
            raise ConfigError(
                f"{key} is set, but an environment of {kind} plays and scores its episodes "
                "itself. Remove it, or remove rollout.env."
            )


def _check_data(config: Config) -> None:
    data, count = config.data, len(entries_of(config.data.train))
    if not count and config.rollout.env_kind == "reasoning_gym":  # each task is an entry
        count = len(str(config.rollout.env).split(","))
    if data.weights is not None and len(data.weights) != count:
        raise ConfigError(
            f"data.weights has {len(data.weights)} numbers, but data.train names {count}. Give one "
            "weight for each entry of its list. A pattern such as parts/*.parquet is one entry."
        )
    if data.weights and not any(data.weights):
        raise ConfigError("data.weights are all 0, so no prompt would be drawn. Raise one.")
    if data.curriculum and (config.rollout.group_size == 1 or not config.is_scored):
        raise ConfigError(
            "data.curriculum compares the rewards of a prompt's responses. It needs a reward, and "
            "a rollout.group_size of 2 or more."
        )


def _redacted_keys(settings: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, dict) and f"{prefix}{name}" != "tools.use":  # that is given whole
            yield from _redacted_keys(value, f"{prefix}{name}.")
        elif isinstance(value, str | list | dict) and REDACTED in str(value):
            yield f"{prefix}{name}"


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


def _check_rollout_workers(config: Config) -> None:
    count, judge = config.cluster.rollout_workers or 0, config.judge
    if count and config.cluster.runtime == "local":
        raise ConfigError(
            f"cluster.rollout_workers is {count}, but the local runtime is one process. Set "
            "cluster.runtime=ray, or remove it."
        )
    if judge.url and count > judge.concurrency:
        raise ConfigError(
            f"cluster.rollout_workers is {count}, but they share the {judge.concurrency} requests "
            "of judge.concurrency, and each needs one. Raise that, or take fewer workers."
        )


def _check_eval(section: EvalConfig) -> None:
    if section.samples > 1 and (section.temperature == 0 or section.top_k == 1):
        key = "top_k is 1" if section.top_k == 1 else "temperature is 0"
        raise ConfigError(
            f"eval.{key}, so a prompt's {section.samples} responses would all be the same. Remove "
            "it, or set eval.samples=1."
        )


def _check_reward(config: Config) -> None:
    counts: dict[str, bool] = {}
    if config.reward.functions:
        counts["reward.weights"] = any(config.reward.weights or [1])
    if config.reward_model.path:
        counts["reward_model.weight"] = bool(config.reward_model.weight)
    if config.judge.url:
        counts["judge.weight"] = bool(config.judge.weight)
    if counts and not any(counts.values()) and not (config.algorithm.teacher or config.rollout.env):
        verb = "is" if len(counts) == 1 and not config.reward.functions else "are all"
        raise ConfigError(
            f"{' and '.join(counts)} {verb} 0, so nothing would be learnt. Raise one."
        )
    model = config.reward_model
    if model.path and model.workers and config.cluster.runtime == "local":
        raise ConfigError(
            f"reward_model.workers is {model.workers}, but the local runtime is one process. Set "
            "cluster.runtime=ray, or remove it to run the reward model beside the policy."
        )


def _check_judge(judge: JudgeConfig) -> None:
    """No message repeats the URL or the variable's name, where a secret may have been pasted."""
    if judge.key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", judge.key_env):
        raise ConfigError(
            "judge.key_env is not the name of an environment variable, in capitals. Put the API "
            "key in a variable and give its name, as in judge.key_env=OPENAI_API_KEY."
        )
    if judge.url is None:
        return
    try:
        url = urlsplit(judge.url)
        is_http = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        is_http = False
    if not is_http or not judge.url.isprintable() or " " in judge.url:
        raise ConfigError(
            "judge.url is not an http or https address. Give the API's base, such as "
            "http://localhost:8000/v1."
        )
    if "@" in url.netloc or url.query or url.fragment:
        raise ConfigError(
            "judge.url has a user name, a password or a query, and would be written to the run "
            "folder with it. Remove that, and give an API key through judge.key_env."
        )
    if judge.model is None:
        raise ConfigError("judge.model is required with judge.url. Give the server's name for it.")
    if own := sorted({"model", "messages", "stream"} & judge.kwargs.keys()):
        raise ConfigError(f"judge.kwargs has {own[0]}, which baton sets itself. Remove it.")
    if {"api_key", "headers", "extra_headers"} & judge.kwargs.keys():
        raise ConfigError(
            "judge.kwargs goes into the request's body and the run folder, so it takes no API key "
            "or headers. Give the key through judge.key_env."
        )
    try:
        json.dumps(judge.kwargs, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"judge.kwargs is sent as JSON, but {error}. Change it.") from None


def check_algorithm(config: Config) -> None:
    algorithm = config.algorithm
    _check_correction(algorithm)
    _check_divergences(algorithm)
    for key, known in (("advantage", ADVANTAGES), ("loss", LOSSES)):
        if (name := getattr(algorithm, key)) not in known and not is_user_code(name):
            nearest = suggestion(_OTHER_NAMES.get(name.lower(), name.lower()), known)
            raise ConfigError(
                f"algorithm.{key} is {name}, which is not built in.{nearest} Choose from "
                f"{', '.join(known)}, or name your own as file.py:name. For a whole algorithm, "
                "such as dapo, set recipe."
            )
    if algorithm.kl_target and not algorithm.kl_coef:
        raise ConfigError(
            "algorithm.kl_target is set, but algorithm.kl_coef is 0, and no factor moves it from "
            "there. Set it to a first value, such as 0.001."
        )
    compares = not (is_user_code(algorithm.advantage) or algorithm.advantage in WITHOUT_GROUPS)
    if (
        config.rollout.group_size == 1
        and compares
        and not (config.verl.groups_of_one and algorithm.advantage != "grpo_passk")
        and config.is_scored
        and config.uses("algorithm.advantage")
    ):
        raise ConfigError(
            f"rollout.group_size is 1, but {algorithm.advantage} compares a prompt's responses "
            "with each other. Set rollout.group_size to 2 or more."
        )
    if algorithm.max_refills and (config.rollout.group_size == 1 or not config.is_scored):
        raise ConfigError(
            "algorithm.max_refills drops groups whose rewards are all the same, which without a "
            "reward or with rollout.group_size=1 is all of them. Set it to 0."
        )


def _check_divergences(algorithm: AlgorithmConfig) -> None:
    if algorithm.kl_loss_coef and not (algorithm.kl_coef and algorithm.kl_in == "reward"):
        raise ConfigError(
            "algorithm.kl_loss_coef is a second KL, but there is none in the reward. For one in "
            "the loss alone, set algorithm.kl_coef in its place."
        )
    pair = algorithm.teacher and (algorithm.teacher_in, algorithm.teacher_estimator)
    if pair == ("loss", "k1"):
        raise ConfigError(
            "algorithm.teacher_estimator is k1, whose gradient in the loss does not depend on the "
            "teacher. Set it to k3 or k1+, or set algorithm.teacher_in=advantage."
        )
    if pair == ("advantage", "top_k"):
        raise ConfigError(
            "algorithm.teacher_estimator is top_k, which needs the learner's own pass. Set "
            "algorithm.teacher_in=loss."
        )


def _check_critic(config: Config) -> None:
    known = [name for name in OptimConfig.model_fields if name not in ("name", "lr")]
    if unknown := min(config.critic.optim.keys() - {*known}, default=None):
        raise ConfigError(
            f"critic.optim has {unknown}.{suggestion(unknown, known)} It takes {', '.join(known)}. "
            "The critic's rate is critic.lr."
        )
    try:
        own = config.critic.optimizer(config.optim)
    except ValidationError as error:
        name, cause = error.errors()[0]["loc"][0], error.errors()[0]["msg"]
        value = config.critic.optim[str(name)]
        raise ConfigError(f"critic.optim.{name} cannot be {value!r:.80}. {cause}.") from None
    if own.warmup_steps and own.warmup_ratio and "warmup_steps" in config.critic.optim:
        raise ConfigError("critic.optim has both warmup_steps and warmup_ratio. Keep one.")


def _check_correction(algorithm: AlgorithmConfig) -> None:
    if algorithm.bypass == "ppo_clip" and algorithm.importance in ("token", "sequence"):
        raise ConfigError(
            "algorithm.importance is set, but with algorithm.bypass=ppo_clip the clipped ratio "
            "already is the importance weight. Remove one of them."
        )
    if algorithm.bypass == "reinforce" and algorithm.loss not in ("ppo", "gpg"):
        raise ConfigError(
            "algorithm.loss is set, but algorithm.bypass=reinforce brings its own loss. Remove one "
            "of them."
        )
    limits = {f"rejection.{mode}": limit for mode, limit in algorithm.rejection.items()}
    for key, limit in (limits | {"importance_limit": algorithm.importance_limit}).items():
        if isinstance(limit, tuple) and key.endswith(("k2", "k3")):
            raise ConfigError(f"algorithm.{key} is a range. Give one number, the upper limit.")
        low, high = limit if isinstance(limit, tuple) else (0, limit)
        if not key.endswith(("k2", "k3")) and not low <= 1 <= high:
            raise ConfigError(
                f"algorithm.{key} is {limit}, which even an on-policy ratio of 1 is outside. Give "
                "a number such as 2, or a range such as [0.5, 2]."
            )
