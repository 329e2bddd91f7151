"""Settings that have no effect, given the others."""

from collections.abc import Iterator

from baton.config.commands import why_unused
from baton.config.data_values import entries_of, is_stream
from baton.config.schema import Config
from baton.config.sections.algorithm import (
    LOSSES,
    brought_defaults,
)


def idle_settings(config: Config) -> Iterator[str]:
    """A sentence for each changed setting that has no effect, given the others."""
    for key in config.unused:
        yield f"{key} has no effect, because {why_unused(config.command, key)}."
    for keys, is_idle, reason in _idle_cases(config):
        for key in keys.split() if is_idle else ():
            if is_changed(config, key):
                yield f"{key} has no effect, because {reason}."
    if config.train.steps and config.optim.warmup_steps > config.train.steps:
        yield "optim.lr is never reached, because optim.warmup_steps exceeds train.steps."


def _idle_cases(config: Config) -> list[tuple[str, object, str]]:
    """Keys, with spaces between them; whether they have no effect; and why."""

    def all_of(section: str, but: str = "") -> str:
        return " ".join(f"{section}.{key}" for key, _ in getattr(config, section) if key != but)

    algorithm, cluster, data, train = config.algorithm, config.cluster, config.data, config.train
    is_rl = config.uses("algorithm.advantage")  # other loops choose their own updates
    one_update = is_rl and train.updates_per_step == train.epochs_per_step == 1
    once = "with one update a step (train.updates_per_step, train.epochs_per_step)"
    no_lora = not config.model.lora_rank
    no_function = not (config.reward.functions or config.rollout.env_kind == "reasoning_gym")
    has_env_rows = config.rollout.env and data.train is None
    no_val = data.val is None and not has_env_rows
    is_local, is_native = cluster.runtime == "local", config.rollout.engine == "native"
    in_place = cluster.trainers == 1 and is_native
    never_overlaps = cluster.colocate or config.rollout.max_lag > 0
    has_stream = has_env_rows or any(map(is_stream, entries_of(data.train)))
    return [
        (all_of("reward", but="max_failure_rate"), no_function, "there is no reward.function"),
        ("reward.max_failure_rate", not config.is_scored, "nothing is scored"),
        (all_of("reward_model"), not config.reward_model.path, "there is no reward_model.path"),
        (all_of("judge"), not config.judge.url, "there is no judge.url"),
        (
            "algorithm.clip_low algorithm.clip_high algorithm.dual_clip",
            one_update and not algorithm.bypass and algorithm.loss in LOSSES,
            f"the ratio is always 1 {once}",
        ),
        ("train.replay_own_routing", one_update, f"the routers have not moved {once}"),
        ("critic.clip", one_update, f"the values have not moved {once}"),
        (
            "algorithm.importance_limit algorithm.importance_normalize",
            config.importance == "none",
            "no importance weights are applied",
        ),
        ("algorithm.kl_in algorithm.kl_estimator", not algorithm.kl_coef, "algorithm.kl_coef is 0"),
        ("algorithm.reference", is_rl and not algorithm.kl_coef, "algorithm.kl_coef is 0"),
        ("algorithm.kl_horizon", not algorithm.kl_target, "there is no algorithm.kl_target"),
        ("algorithm.kl_loss_estimator", not algorithm.kl_loss_coef, "algorithm.kl_loss_coef is 0"),
        (
            " ".join(key for key in all_of("algorithm").split() if "teacher_" in key),
            not algorithm.teacher,
            "there is no algorithm.teacher",
        ),
        ("algorithm.teacher_key", isinstance(algorithm.teacher, str), "there is one teacher"),
        (
            "algorithm.teacher_top_k algorithm.teacher_min_logprob",
            algorithm.teacher and algorithm.teacher_estimator != "top_k",
            "algorithm.teacher_estimator is not top_k",
        ),
        (
            "algorithm.teacher_clip",
            algorithm.teacher and algorithm.teacher_in != "policy_gradient",
            "algorithm.teacher_in is not policy_gradient",
        ),
        ("algorithm.refill_metric", not algorithm.max_refills, "algorithm.max_refills is 0"),
        (
            "algorithm.overlong_penalty",
            not algorithm.overlong_share,
            "algorithm.overlong_share is 0",
        ),
        (
            "rollout.max_turns rollout.agent_timeout_s tools.format",
            not (config.has_agent or config.tools.use),
            "there is no rollout.agent or tools.use",
        ),
        (all_of("tools", but="format"), not config.tools.use, "there is no tools.use"),
        ("data.prompt_key", data.prompt_template, "data.prompt_template is set"),
        (
            "model.lora_alpha model.lora_targets model.lora_exclude",
            no_lora,
            "there is no model.lora_rank",
        ),
        ("rollout.env_kwargs", not config.rollout.env, "there is no rollout.env"),
        ("rollout.engine_kwargs", is_native, "rollout.engine is native"),
        ("train.offload", not cluster.colocate, "no sampler needs the trainers' devices"),
        ("train.overlap", never_overlaps, "only separate samplers without a lag overlap"),
        ("optim.betas optim.eps", config.optim.name != "adamw", "optim.name is not adamw"),
        ("optim.min_lr_ratio", config.optim.schedule == "constant", "optim.schedule is constant"),
        (f"train.eval_every train.eval_at_start {all_of('eval')}", no_val, "there is no data.val"),
        ("train.hook_timeout_s", not train.hooks, "there is no train.hooks"),
        ("train.patience", no_val, "there is no data.val"),
        (
            "train.patience",
            not no_val and not train.eval_every,
            "without train.eval_every no step is validated before the last",
        ),
        (
            "eval.top_p eval.top_k",
            not no_val and not config.eval.sampling(config.rollout).temperature,
            "responses are greedy without eval.samples or eval.temperature",
        ),
        ("reward.timeout_s", config.reward.workers == 0, "reward.workers=0 cannot stop a call"),
        ("verl.groups_of_one", config.rollout.group_size > 1, "rollout.group_size is not 1"),
        ("verl.dataset_config", not config.verl.dataset_class, "there is no verl.dataset_class"),
        ("verl.reward_manager verl.reward_fn_key", no_function, "there is no reward.function"),
        ("verl.overlong_per_token", not config.verl.reward_manager, "there is no reward manager"),
        ("verl.overlong_after", not config.verl.overlong_per_token, "a token costs nothing"),
        (
            all_of("tracking", but="rollouts"),
            not config.tracking.backends,
            "there is no tracking.backends",
        ),
        ("cluster.address cluster.max_restarts", is_local, "cluster.runtime is not ray"),
        ("data.max_val_rows", no_val, "there is no data.val"),
        (
            "data.subset",
            not (config.data.max_train_rows or config.data.max_val_rows),
            "there is no data.max_train_rows or data.max_val_rows",
        ),
        ("data.subset", bool(config.verl.dataset_class), "verl.dataset_class chooses the rows"),
        ("data.subset_seed", config.data.subset != "random", "data.subset is not random"),
        ("cluster.timeout_s", is_local and in_place and not has_stream, "all runs in one process"),
        ("sync.bucket_mb", in_place and cluster.colocate, "no weights are copied"),
        ("sync.engine_kwargs sync.delta_mb", cluster.colocate, "cluster.colocate is true"),
    ]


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
