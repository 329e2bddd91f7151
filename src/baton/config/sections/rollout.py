"""The keys of `rollout`, `tools` and `eval`."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
)

from baton.config.sections.values import (
    Count,
    CountOrZero,
    Float,
    Function,
    Positive,
    PositiveOrZero,
    Section,
    Text,
    listed,
    unescaped,
)


class RolloutConfig(Section):
    """How responses are sampled."""

    group_size: Count = 8
    """Responses to each prompt."""
    max_response_tokens: Count | None = None
    """Counts the end-of-sequence token. Default: 512, or half a short context."""
    temperature: PositiveOrZero = 1.0
    """For sampling and for the learner's log-probabilities. Training refuses 0."""
    top_p: Annotated[Float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that reach this probability, after `top_k`'s cut."""
    top_k: Count | None = None
    """Sample from this many of the likeliest tokens. Default: off."""
    cache_mb: Positive | None = None
    """The KV cache's budget in MiB; free memory bounds it too. Default: what a full batch needs."""
    engine: Text = "native"
    """What samples: baton's own code, or an [inference engine](samplers.md#inference-engines).
    `sglang` and `trtllm` are experimental."""
    engine_kwargs: dict[str, Any] = {}
    """Such an engine's own arguments."""
    tensor_parallel: Count = 1
    """Devices for each such engine, on one node."""
    max_lag: CountOrZero = 0
    """Steps by which sampling may [run ahead](samplers.md#lag)."""
    agent: Function | None = None
    """What plays an episode; see [Agents](agents.md). Default: one turn, or `tools` with
    `tools.use`."""
    max_turns: Count = 16
    """The model's turns in an episode."""
    agent_timeout_s: Positive = 600.0
    """An agent's time between two turns, tools included."""
    stop: Annotated[list[Annotated[Text, AfterValidator(unescaped)]], BeforeValidator(listed)] = []
    """Strings that [end a response](agents.md#stop-strings)."""
    env: Text | None = None
    """An [environment](environments.md), as `openenv:URL`, `reasoning_gym:NAME` or
    `verifiers:NAME`."""
    env_kwargs: dict[str, Any] = {}
    """Its options."""
    max_episodes: Count | None = None
    """Episodes that run at once, over the whole run. Default: all of a step, or what the
    environment takes."""

    @property
    def env_kind(self) -> str | None:
        return self.env and self.env.partition(":")[0]


class ToolsConfig(Section):
    """What the model may call. See [Tools](tools.md)."""

    use: Function | dict[str, Any] | list[Function | dict[str, Any]] | None = None
    """Functions, classes, verl's tool files or MCP servers: one, or a list."""
    format: Text = "auto"
    """How the model [writes a call](tools.md#formats)."""
    timeout_s: Positive = 60.0
    """For each call, and for starting or closing a tool."""
    max_calls: Count = 8
    """How many calls of one turn run."""
    max_result_chars: Count = 4000
    """How much of a result is kept."""
    truncate: Literal["left", "middle", "right"] = "middle"
    """The part of a longer result that is lost."""
    retries: CountOrZero = 3
    """Further tries after an [outage](tools.md#outages)."""


class EvalConfig(Section):
    """How held-out prompts are sampled, in validation and [`baton eval`](eval.md)."""

    # Up to here, the number of ways to choose among a prompt's responses fits a float.
    samples: Annotated[Count, Field(le=1024)] = 1
    """Responses to each prompt."""
    temperature: PositiveOrZero | None = None
    """0 is greedy. Default: 0 for one sample, 1 for several."""
    top_p: Annotated[Float, Field(gt=0, le=1)] = 1.0
    """As `rollout.top_p`, which does not apply here."""
    top_k: Count | None = None
    """As `rollout.top_k`, which does not apply here. Default: off."""
    pass_reward: Float | None = None
    """The least reward that [passes](eval.md#what-passes). Default: by the reward."""

    def sampling(self, rollout: RolloutConfig) -> RolloutConfig:
        """`rollout` as it is for held-out prompts: one response is greedy, and several are not."""
        temperature = float(self.samples > 1) if self.temperature is None else self.temperature
        own = {"temperature": temperature, "top_p": self.top_p, "top_k": self.top_k}
        return rollout.model_copy(update=own | {"group_size": self.samples})
