"""The records that the stages of a step hand to each other. Token ids are the truth."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

Message = dict[str, Any]
Metrics = dict[str, float]
TokenIds = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Prompt:
    """One row of the data, ready to sample from."""

    index: int  # among the data set's rows, from 0, counted before long prompts are dropped
    origin: str  # where a person finds the row, such as "train.csv, line 7"
    content: str | list[Message]  # as the row gives it, without `data.system_prompt`
    token_ids: TokenIds
    answer: Any = None
    source: str | None = None  # the row's `data_source`
    columns: Mapping[str, Any] = field(default_factory=dict)  # the whole row


@dataclass(frozen=True, slots=True)
class Draw:
    """One visit to a prompt. Its responses form a group."""

    prompt: Prompt
    epoch: int = 0

    @property
    def group(self) -> str:
        return f"{self.epoch}-{self.prompt.index}"


class StopReason(StrEnum):
    STOP = "stop"  # the model sampled an end-of-sequence id
    LENGTH = "length"
    ABORT = "abort"  # cut off by a hand-over; another request continues it, so no rollout has this


@dataclass(frozen=True, slots=True)
class Request:
    """What a sampler is asked for. It carries every setting: no model default fills a gap."""

    prompt_ids: TokenIds
    max_tokens: int
    temperature: float  # 0 is greedy
    top_p: float
    top_k: int | None
    stop_ids: frozenset[int]
    seed: int  # 64 bits that, with a token's position, decide that token's draw
    sampled: int = 0  # how many of `prompt_ids` are the response so far; positions count from here
    group: str = ""  # requests with the same one share a prefix, and so a sampler


@dataclass(frozen=True, slots=True)
class Completion:
    token_ids: TokenIds
    logprobs: tuple[float, ...]  # of softmax(logits / temperature), before any top-p or top-k cut
    policy_versions: tuple[int, ...]
    stop_reason: StopReason


@dataclass(frozen=True, slots=True)
class Score:
    """A response's reward. A failed reward has no value, and `error` says why."""

    value: float | None
    extras: Mapping[str, float] = field(default_factory=dict)  # further numbers to log
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Rollout:
    """One response. The four per-token fields have the same length."""

    id: str
    group: str
    prompt: Prompt
    response: str
    response_ids: TokenIds
    response_mask: tuple[int, ...]  # 1 on the tokens that the policy sampled
    logprobs: tuple[float, ...]
    policy_versions: tuple[int, ...]
    stop_reason: StopReason
    score: Score = Score(None)
    advantage: float | None = None  # None leaves the response out of the loss


class Example(NamedTuple):
    """All that a learner needs of one response."""

    prompt_ids: TokenIds
    response_ids: TokenIds
    response_mask: tuple[int, ...]
    sampler_logprobs: tuple[float, ...]
    advantage: float
    is_stale: bool = False  # older weights than the learner's sampled some of it
