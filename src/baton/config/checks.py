"""Settings that are each valid, but senseless together or without effect."""

from collections.abc import Iterator

from baton.config.schema import ClusterConfig, Config
from baton.errors import ConfigError

# Keys of parts that baton does not have. Only their defaults describe what it does.
_MISSING_PARTS = {
    "rollout.max_lag": "asynchronous training",
    "algorithm.kl_coef": "reference policy",
    "cluster.colocate": "separate samplers",
}


def check(config: Config) -> None:
    for key, part in _MISSING_PARTS.items():
        if _is_changed(config, key):
            raise ConfigError(f"{key} is set, but this version of baton has no {part}. Remove it.")
    _check_cluster(config.cluster)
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
    if cluster.samplers not in (1, trainers):
        raise ConfigError(
            f"cluster.samplers is {cluster.samplers}, but each of the {trainers} trainers samples "
            "for itself. Remove it, or set cluster.trainers."
        )


def idle_settings(config: Config) -> Iterator[str]:
    """A sentence for each changed setting that has no effect, given the others."""
    one_update = config.train.updates_per_step == 1
    is_local = config.cluster.runtime == "local"
    on_policy = "the ratio is always 1 with train.updates_per_step=1"
    cases = [
        ("algorithm.clip_low", one_update, on_policy),
        ("algorithm.clip_high", one_update, on_policy),
        ("algorithm.dual_clip", one_update, on_policy),
        ("optim.betas", config.optim.name != "adamw", "optim.name is not adamw"),
        ("optim.min_lr_ratio", config.optim.schedule != "cosine", "optim.schedule is not cosine"),
        ("train.eval_every", config.data.val is None, "there is no data.val"),
        ("reward.timeout_s", config.reward.workers == 0, "reward.workers=0 cannot stop a call"),
        ("cluster.address", is_local, "cluster.runtime is not ray"),
        ("cluster.timeout_s", is_local, "cluster.runtime is not ray"),
        ("cluster.max_restarts", is_local, "cluster.runtime is not ray"),
        ("sync.bucket_mb", True, "each sampler is in its trainer's process"),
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
