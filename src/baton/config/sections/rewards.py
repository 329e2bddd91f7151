"""The keys of `reward`, `reward_model` and `judge`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from baton.config.sections.values import (
    Count,
    CountOrZero,
    Float,
    Fraction,
    Function,
    Positive,
    Section,
    Text,
)
from baton.errors import ConfigError


class RewardConfig(Section):
    """Functions that score a response. See [Rewards](rewards.md)."""

    function: Function | Annotated[list[Function], Field(min_length=1)] | None = None
    """A [built-in](rewards.md#built-ins) or your own, or a list of them."""
    weights: list[Float] | None = None
    """The reward is the weighted sum of the functions. Default: 1 each."""
    kwargs: dict[str, Any] = {}
    """Constant arguments, for each function that takes them."""
    timeout_s: Positive = 30.0
    """How long one call may run."""
    workers: CountOrZero | None = None
    """Processes that run the functions, for the driver and for each rollout worker; 0 uses their
    own. Default: half the cores, from 2 to 8."""
    max_failure_rate: Fraction = 0.5
    """The share of a step's or a validation's rewards that may [fail](rewards.md#failures)."""

    @property
    def functions(self) -> list[Function]:
        if self.function is None:
            return []
        return self.function if isinstance(self.function, list) else [self.function]

    @property
    def runs_code(self) -> bool:
        return "code" in self.functions

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.functions):
            raise ConfigError(
                f"reward.weights has {len(self.weights)} numbers, but reward.function names "
                f"{len(self.functions)}. Give one weight for each function."
            )
        return self


class RewardModelConfig(Section):
    """A [classifier](rewards.md#a-reward-model) as a part of the reward."""

    path: Text | None = None
    """Its folder or Hub name."""
    label: Text | None = None
    """The name or number of the label that scores. Required where there are several."""
    text: Literal["auto", "chat", "response", "joined", "pair"] = "auto"
    """What it reads. `auto` is `chat` if its tokenizer has a chat template, and else `joined`."""
    weight: Float = 1.0
    """Its weight in the reward."""
    workers: CountOrZero = 0
    """Devices of its own, with `cluster.runtime=ray`. 0 puts it beside the trainers."""


class JudgeConfig(Section):
    """A chat model as a part of the reward. See [Judges](rewards.md#a-judge)."""

    url: Text | None = None
    """The base of an OpenAI-compatible API, which often ends in `/v1`."""
    model: Text | None = None
    """The server's name for the model. Required with `judge.url`."""
    prompt: Text | None = None
    """Instructions, a Jinja template, or a file with either. Default: rate correctness and
    helpfulness."""
    weight: Float = 1.0
    """Its weight in the reward."""
    key_env: Text | None = None
    """The environment variable that holds the API key."""
    kwargs: dict[str, Any] = {}
    """Further fields of the request, such as `max_tokens`."""
    concurrency: Count = 16
    """Requests at once, over the whole run."""
    retries: CountOrZero = 6
    """Further tries for each request."""
    timeout_s: Positive = 120.0
    """How long one try may take."""
