"""What the native sampler's two engines have in common."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from baton.records import Request


@dataclass(eq=False, slots=True)
class Job:
    """A request, and its response so far."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Engine(Protocol):
    def admit(self, job: Job) -> bool:
        """Take on a job, unless there is no room for it yet."""

    def advance(self) -> tuple[list[Job], Tensor]:
        """Run the model. Returns some jobs, with the float32 logits of each one's next token."""

    def release(self, job: Job) -> None:
        """Forget a job that has had its first logits."""

    def reset(self) -> None:
        """Forget all jobs, and all that the present weights have computed."""
