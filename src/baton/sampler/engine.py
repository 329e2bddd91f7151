"""What the native sampler's two engines have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from baton.model.attention import KeyPath
from baton.records import Request

Run = tuple[
    Sequence[int], KeyPath
]  # new tokens, and the slots of their sequence up to the last one


@dataclass(eq=False, slots=True)
class Job:
    """A request, and its response so far."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)  # guessed next tokens, in the present pass

    @property
    def stem(self) -> int:
        """The length of what it shares with its group, which is the prompt before any turn."""
        return len(self.request.prompt_ids) - self.request.sampled

    @property
    def branch(self) -> int:
        """The length of the rest."""
        return self.request.sampled + len(self.tokens)


def last_token(job: Job, path: KeyPath) -> Run:
    """With its draft. What a wrong guess writes to the cache, the right token replaces."""
    return [job.tokens[-1], *job.draft], path[: job.stem + job.branch + len(job.draft)]


class Engine(Protocol):
    def admit(self, job: Job) -> bool:
        """Take on a job, unless there is no room for it yet."""

    def advance(self) -> tuple[list[Job], Tensor]:
        """Run the model. Returns some jobs, with the float32 logits of each one's next token.

        A job has a further row for each token of its draft: the logits that would follow it.
        """

    def routes(self, job: Job) -> bytes:
        """For a `Completion`, from a job that has a token and has not been released."""

    def release(self, job: Job) -> None:
        """Forget a job that has had its first logits."""

    def reset(self) -> None:
        """Forget all jobs, and all that the present weights have computed."""
