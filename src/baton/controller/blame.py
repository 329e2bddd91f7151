"""Tell the rank that caused a failure from those that only suffer from it."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from baton.controller.activity import Status
from baton.errors import BatonError, WorkerError

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by|Broken pipe|gloo/transport|[NH]CCL (error|communicator)"
    r"|Dist(Backend|Network|Store)Error"
)


@dataclass(frozen=True, slots=True)
class Raised:
    summary: str  # the exception's type and text
    traceback: str
    cause: BaseException | None

    @property
    def is_echo(self) -> bool:
        """Whether this is what a rank sees when another one leaves a collective."""
        return _LOST_PEER.search(f"{self.summary}\n{self.traceback}") is not None


@dataclass(frozen=True, slots=True)
class Gone:
    reason: str


Answer = Status | Gone | None  # None from a rank that does not answer


def worker_error(message: str, rank: int, cause: BaseException | None = None) -> WorkerError:
    """A `WorkerError` that the `except` clauses written for `cause` also catch."""
    error: Any = WorkerError(message)
    if isinstance(cause, Exception) and not isinstance(cause, StopIteration | StopAsyncIteration):
        members = {
            "__module__": WorkerError.__module__,
            "__str__": lambda _: message,
            "__reduce__": lambda _: (worker_error, (message, rank, cause)),
        }
        with suppress(TypeError):  # not every type can be a base
            both: Any = type("WorkerError", (WorkerError, type(cause)), members)
            error = both.__new__(both)
            error.args = (message,)
            vars(error).update(vars(cause))
    vars(error).update(rank=rank, cause=cause)
    return error


def for_failure(
    method: str, names: Sequence[str], errors: Mapping[int, Raised | Gone], answers: list[Answer]
) -> WorkerError:
    """The first cause of `errors`, which are those of one call, by rank."""
    raised = {rank: error for rank, error in errors.items() if isinstance(error, Raised)}
    own = [rank for rank in raised if not raised[rank].is_echo]
    gone = {rank: error for rank, error in errors.items() if isinstance(error, Gone)}
    if not own:
        gone = _gone(answers) | gone
    if gone:
        return _death(method, names, gone)
    silent = [rank for rank, answer in enumerate(answers) if answer is None and rank not in raised]
    if silent and not own:
        return worker_error(
            f"{names[silent[0]]} is lost in {method}: its connection to rank {min(raised)} broke, "
            f"and it does not answer.{_likewise(silent)} Check whether that node is up.",
            silent[0],
        )

    def age_s(rank: int) -> float:
        answer = answers[rank]
        return (answer.failed_ago_s or 0.0) if isinstance(answer, Status) else 0.0

    first = max(sorted(own or raised), key=age_s)
    error = raised[first]
    if isinstance(error.cause, BatonError):  # it has said all that there is to say
        return worker_error(f"{names[first]} failed in {method}: {error.cause}", first, error.cause)
    message = f"{names[first]} raised in {method}: {error.summary}\n\n{error.traceback}"
    return worker_error(message.rstrip(), first, error.cause)


def for_stall(
    method: str,
    names: Sequence[str],
    pending: Collection[int],
    answers: list[Answer],
    timeout_s: float,
) -> WorkerError:
    if gone := _gone(answers):
        return _death(method, names, gone)
    statuses = {rank: answer for rank, answer in enumerate(answers) if isinstance(answer, Status)}
    if suspects := [rank for rank in range(len(answers)) if rank not in statuses]:
        suspects.sort(key=lambda rank: rank not in pending)
        found = "It does not answer: its process is frozen or holds the GIL, or its node is lost."
    else:
        suspects, found = _laggards(statuses, pending)
    return worker_error(
        f"{names[suspects[0]]} stalled in {method}: no result and no progress for {timeout_s:g} s."
        f"{_likewise(suspects)} If the work is only slow, raise timeout_s (in a run, "
        f"cluster.timeout_s), or have your worker call report_progress(). {found}",
        suspects[0],
    )


def _laggards(statuses: Mapping[int, Status], pending: Collection[int]) -> tuple[list[int], str]:
    """The ranks that the others wait for, and where the first of them is."""
    counts = {rank: status.collectives or 0 for rank, status in statuses.items()}
    fewest, most = min(counts.values()), max(counts.values())
    in_torch = [rank for rank in pending if "torch/distributed" in statuses[rank].stack]
    behind = [rank for rank in counts if counts[rank] == fewest < most]
    # One that has returned is at fault only if it has left the others in a collective.
    behind = [rank for rank in behind if rank in pending] or (behind if in_torch else [])
    suspects = behind or [rank for rank in sorted(pending) if rank not in in_torch] or [*in_torch]
    count = f"It has entered {fewest} collectives, and others {most}. " if behind else ""
    stack = statuses[suspects[0]].stack
    return suspects, count + (f"It is at:\n{stack}" if stack else "It is not running any call.")


def _gone(answers: list[Answer]) -> dict[int, Gone]:
    return {rank: answer for rank, answer in enumerate(answers) if isinstance(answer, Gone)}


def _death(method: str, names: Sequence[str], gone: Mapping[int, Gone]) -> WorkerError:
    rank = min(gone)
    return worker_error(
        f"{names[rank]} died in {method}.{_likewise(sorted(gone))} Look at its last output and at "
        f"that node's free memory. Ray says: {gone[rank].reason}",
        rank,
    )


def _likewise(ranks: Sequence[int]) -> str:
    others = ", ".join(map(str, ranks[1:9])) + (", ..." if len(ranks) > 9 else "")
    return f" Likewise rank{'s' * (len(ranks) > 2)} {others}." if others else ""
