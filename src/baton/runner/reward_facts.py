"""The reward model and the judge, in lines for a person."""

from collections.abc import Sequence

from baton.config import Config
from baton.rewards.classifier import ClassifierSource


def reward_model_parameters(config: Config) -> int:
    assert config.reward_model.path
    return ClassifierSource(config.reward_model.path, config.model.trust_remote_code).parameters()


def reward_facts(config: Config) -> dict[str, str]:
    model, judge, facts = config.reward_model, config.judge, {}
    if model.path:
        parameters = reward_model_parameters(config)
        where = "a whole copy beside each trainer"
        if model.workers:
            where = f"on {model.workers} device{'s' * (model.workers > 1)} of its own"
        facts["scorer"] = f"{model.path}: {parameters / 1e6:,.1f}M parameters; {where}"
    if judge.url:
        facts["judge"] = f"{judge.model} at {judge.url}; up to {judge.concurrency} requests at once"
    return facts


def trial_verdict(config: Config, values: Sequence[float]) -> str:
    """`values` are the trial responses' rewards, in which a reward model has no part."""
    tried = f"runs, and gives {min(values):g} to {max(values):g} on trial responses"
    if not config.is_scored:
        return "none, so every response scores 0"
    if not config.has_reward:
        return "the agent's own, which was not run"
    if not config.reward_model.path:
        return tried
    if config.reward.functions or config.judge.url:
        return f"{tried}, without the reward model"
    return "the reward model's config and tokenizer fit the rows; its weights were not read"
