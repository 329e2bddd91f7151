"""Settings of the reward's parts that are senseless together, or without effect."""

import json
import re
from urllib.parse import urlsplit

from baton.config.schema import Config
from baton.config.scoring import JudgeConfig, RewardConfig, RewardModelConfig
from baton.errors import ConfigError


def check_scoring(config: Config) -> None:
    _check_weights(config)
    _check_judge(config.judge)
    model = config.reward_model
    if model.path and model.workers and config.cluster.runtime == "local":
        raise ConfigError(
            f"reward_model.workers is {model.workers}, but the local runtime is one process. Set "
            "cluster.runtime=ray, or remove it to run the reward model beside the policy."
        )


def _check_weights(config: Config) -> None:
    counts: dict[str, bool] = {}
    if config.reward.functions:
        counts["reward.weights"] = any(config.reward.weights or [1])
    if config.reward_model.path:
        counts["reward_model.weight"] = bool(config.reward_model.weight)
    if config.judge.url:
        counts["judge.weight"] = bool(config.judge.weight)
    if counts and not any(counts.values()) and not config.algorithm.teacher:
        verb = "is" if len(counts) == 1 and not config.reward.functions else "are all"
        raise ConfigError(
            f"{' and '.join(counts)} {verb} 0, so nothing would be learnt. Raise one."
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


def idle_cases(config: Config) -> list[tuple[tuple[str, ...], bool, str]]:
    """Keys, whether they have no effect, and why."""
    of_functions = RewardConfig.model_fields.keys() - {"max_failure_rate"}
    return [
        (
            tuple(f"reward.{name}" for name in sorted(of_functions)),
            not config.reward.functions,
            "there is no reward.function",
        ),
        (("reward.max_failure_rate",), not config.is_scored, "nothing is scored"),
        (
            tuple(f"reward_model.{name}" for name in RewardModelConfig.model_fields),
            not config.reward_model.path,
            "there is no reward_model.path",
        ),
        (
            tuple(f"judge.{name}" for name in JudgeConfig.model_fields),
            not config.judge.url,
            "there is no judge.url",
        ),
    ]
