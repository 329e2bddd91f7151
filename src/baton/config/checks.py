"""Settings that are each valid, but senseless together or without effect."""

from collections.abc import Iterator

from baton.config.schema import AlgorithmConfig, ClusterConfig, Config
from baton.errors import ConfigError

# Keys of parts that baton does not have. Only their defaults describe what it does.
_MISSING_PARTS = {"algorithm.kl_coef": "reference policy"}


def check(config: Config) -> None:
    for key, part in _MISSING_PARTS.items():
        if _is_changed(config, key):
            raise ConfigError(f"{key} is set, but this version of baton has no {part}. Remove it.")
    _check_cluster(config.cluster)
    _check_samplers(config)
    _check_correction(config.algorithm)
    rollout, train = config.rollout, config.train
    if rollout.group_size == 1:
        raise ConfigError(
            "rollout.group_size is 1, but grpo compares a prompt's responses with each other. Set "
            "rollout.group_size to 2 or more."
        )
    if rollout.temperature == 0 or rollout.top_k == 1:
        key, fix = ("top_k is 1", "2 or more") if rollout.top_k == 1 else ("temperature is 0", "1")
        raise ConfigError(
            f"rollout.{key}, so a prompt's responses would all be the same and nothing would be "
            f"learnt. Set it to {fix}. Validation is greedy in any case."
        )
    if train.prompts_per_step and train.prompts_per_step % train.updates_per_step:
        raise ConfigError(
            f"train.prompts_per_step ({train.prompts_per_step}) does not split evenly into "
            f"train.updates_per_step ({train.updates_per_step}). Make it a multiple."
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


def _check_correction(algorithm: AlgorithmConfig) -> None:
    if algorithm.bypass == "ppo_clip" and algorithm.importance in ("token", "sequence"):
        raise ConfigError(
            "algorithm.importance is set, but with algorithm.bypass=ppo_clip the clipped ratio "
            "already is the importance weight. Remove one of them."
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


def idle_settings(config: Config) -> Iterator[str]:
    """A sentence for each changed setting that has no effect, given the others."""
    bypass, unweighted = config.algorithm.bypass, config.importance == "none"
    one_update = config.train.updates_per_step == 1 and not bypass
    is_local = config.cluster.runtime == "local"
    on_policy = "the ratio is always 1 with train.updates_per_step=1"
    clips = ("algorithm.clip_low", "algorithm.clip_high", "algorithm.dual_clip")
    in_place = config.cluster.trainers == 1 and config.rollout.engine == "native"
    cases = [
        *((key, one_update, on_policy) for key in clips),
        *((key, bypass == "reinforce", "algorithm.bypass is reinforce") for key in clips),
        ("algorithm.importance_limit", unweighted, "no importance weights are applied"),
        ("algorithm.importance_normalize", unweighted, "no importance weights are applied"),
        ("rollout.engine_kwargs", config.rollout.engine == "native", "rollout.engine is native"),
        ("train.offload", not config.cluster.colocate, "no sampler needs the trainers' devices"),
        ("optim.betas", config.optim.name != "adamw", "optim.name is not adamw"),
        ("optim.min_lr_ratio", config.optim.schedule != "cosine", "optim.schedule is not cosine"),
        ("train.eval_every", config.data.val is None, "there is no data.val"),
        ("reward.timeout_s", config.reward.workers == 0, "reward.workers=0 cannot stop a call"),
        ("cluster.address", is_local, "cluster.runtime is not ray"),
        ("cluster.timeout_s", is_local and in_place, "all runs in one process"),
        ("cluster.max_restarts", is_local, "cluster.runtime is not ray"),
        ("sync.bucket_mb", in_place and config.cluster.colocate, "no weights are copied"),
        ("sync.engine_kwargs", config.cluster.colocate, "cluster.colocate is true"),
    ]
    for key, is_idle, reason in cases:
        if is_idle and _is_changed(config, key):
            yield f"{key} has no effect, because {reason}."
    if config.train.steps and config.optim.warmup_steps > config.train.steps:
        yield "optim.lr is never reached, because optim.warmup_steps exceeds train.steps."


def _is_changed(config: Config, key: str) -> bool:
    name, _, field = key.partition(".")
    section = getattr(config, name)
    return bool(getattr(section, field) != type(section).model_fields[field].default)
