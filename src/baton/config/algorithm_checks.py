"""Settings of the algorithm that are senseless together, or without effect."""

from baton.config import scoring_checks
from baton.config.algorithm import ADVANTAGES, LOSSES, WITHOUT_GROUPS, AlgorithmConfig
from baton.config.schema import Config
from baton.errors import ConfigError, suggestion

_OTHER_NAMES = {
    "vanilla": "ppo",
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
    "reinforce++": "reinforce_plus_plus",
}


def check_algorithm(config: Config) -> None:
    scoring_checks.check_scoring(config)
    algorithm = config.algorithm
    _check_name("advantage", algorithm.advantage, ADVANTAGES)
    _check_name("loss", algorithm.loss, LOSSES)
    _check_correction(algorithm)
    _check_kl(algorithm)
    compares = algorithm.advantage in ADVANTAGES and algorithm.advantage not in WITHOUT_GROUPS
    if config.rollout.group_size == 1 and compares and config.is_scored:
        raise ConfigError(
            f"rollout.group_size is 1, but {algorithm.advantage} compares a prompt's responses "
            "with each other. Set rollout.group_size to 2 or more."
        )
    if algorithm.max_refills and (config.rollout.group_size == 1 or not config.is_scored):
        raise ConfigError(
            "algorithm.max_refills drops groups whose rewards are all the same, which without a "
            "reward or with rollout.group_size=1 is all of them. Set it to 0."
        )


def _check_name(key: str, name: object, known: tuple[str, ...]) -> None:
    if isinstance(name, str) and name not in known and ":" not in name:
        nearest = suggestion(_OTHER_NAMES.get(name.lower(), name.lower()), known)
        raise ConfigError(
            f"algorithm.{key} is {name}, which is not built in.{nearest} Choose from "
            f"{', '.join(known)}, or name your own as file.py:name. For a whole algorithm, such as "
            "dapo, set recipe."
        )


def _check_kl(algorithm: AlgorithmConfig) -> None:
    if algorithm.kl_target and not algorithm.kl_coef:
        raise ConfigError(
            "algorithm.kl_target is set, but algorithm.kl_coef is 0, and no factor moves it from "
            "there. Set it to a first value, such as 0.001."
        )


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


def idle_cases(config: Config) -> list[tuple[tuple[str, ...], bool, str]]:
    """Keys, whether they have no effect, and why."""
    algorithm, train = config.algorithm, config.train
    one_update = train.updates_per_step == train.epochs_per_step == 1
    once = "with one update a step (train.updates_per_step, train.epochs_per_step)"
    return [
        *scoring_checks.idle_cases(config),
        (
            ("algorithm.clip_low", "algorithm.clip_high", "algorithm.dual_clip"),
            one_update and not algorithm.bypass and algorithm.loss in LOSSES,
            f"the ratio is always 1 {once}",
        ),
        (("critic.clip",), one_update, f"the values have not moved {once}"),
        (
            ("algorithm.importance_limit", "algorithm.importance_normalize"),
            config.importance == "none",
            "no importance weights are applied",
        ),
        (
            ("algorithm.kl_in", "algorithm.kl_estimator", "algorithm.reference"),
            not algorithm.kl_coef,
            "algorithm.kl_coef is 0",
        ),
        (("algorithm.kl_horizon",), not algorithm.kl_target, "there is no algorithm.kl_target"),
        (("algorithm.teacher_coef",), not algorithm.teacher, "there is no algorithm.teacher"),
        (("algorithm.refill_metric",), not algorithm.max_refills, "algorithm.max_refills is 0"),
        (
            ("algorithm.overlong_penalty",),
            not algorithm.overlong_share,
            "algorithm.overlong_share is 0",
        ),
    ]
