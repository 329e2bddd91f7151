"""Wait for one call on a group, and name the rank at fault if it fails or stalls."""

import asyncio
import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError, UnserializableException

from baton.controller.ray import cluster
from baton.controller.ray.actor import WorkerStatus
from baton.controller.worker import worker_error
from baton.errors import BatonError, WorkerError
from baton.support.aio import discard

_QUICK_S = 0.1
_ANSWER_TIMEOUT_S = 5.0
_COURTESY_S = 1.0  # to hear of an earlier cause than the error in hand
_VITALS_S = 1.0  # between looks at the cluster's own processes
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_OWN_FRAMES = re.compile(r'  File ".*controller/ray/actor\.py".*\n(    .*\n)*')
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by|Broken pipe|gloo/transport|[NH]CCL (error|communicator)"
    r"|Dist(Backend|Network|Store)Error"
)


@dataclass(frozen=True, slots=True)
class _Raised:
    """An exception in a rank."""

    summary: str  # the exception's type and text
    traceback: str
    cause: BaseException | None

    @property
    def is_echo(self) -> bool:
        """Whether this is what a rank sees when another one leaves a collective."""
        return _LOST_PEER.search(f"{self.summary}\n{self.traceback}") is not None


@dataclass(frozen=True, slots=True)
class _Gone:
    """A rank whose process has ended."""

    reason: str


_Answer = WorkerStatus | _Gone | None  # None from a rank that does not answer


class CallWatcher:
    """Waits for one call. A failure or a stall becomes a `WorkerError` for the rank at fault."""

    def __init__(
        self,
        actors: Sequence[Any],
        names: Sequence[str],
        method: str,
        ranks: Mapping[Any, int],  # by ref
        timeout_s: float,
    ) -> None:
        self._actors = actors
        self._names = names
        self._method = method
        self._ranks = ranks
        self._timeout_s = timeout_s
        self._deadline = time.monotonic() + timeout_s

    def wait(self) -> list[Any]:
        refs = list(self._ranks)
        # One `get` is the cheapest way, but it does not always return at the first error.
        with suppress(RayError):
            return ray.get(refs, timeout=_QUICK_S)
        values, pending = {}, refs
        while pending:  # a wait for the first would go through all refs again for each result
            done, pending = _settled(pending, min(self._left_s(), _QUICK_S))
            if not done:
                self._check_progress()
            for ref in done:
                try:
                    values[ref] = ray.get(ref, timeout=max(self._timeout_s, _ANSWER_TIMEOUT_S))
                except RayError as error:
                    raise self._failure(ref, error) from None
        return [values[ref] for ref in refs]

    async def wait_async(self) -> list[Any]:
        futures = {asyncio.wrap_future(ref.future()): ref for ref in self._ranks}
        pending = set(futures)
        try:
            while pending:
                done, pending = await asyncio.wait(
                    pending, timeout=self._left_s(), return_when=asyncio.FIRST_EXCEPTION
                )
                for future in done:
                    if (error := future.exception()) is not None:
                        raise await asyncio.to_thread(self._failure, futures[future], error)
                if pending:
                    await asyncio.to_thread(self._check_progress)
            return [future.result() for future in futures]
        finally:
            for future in futures:
                discard(future)

    def _left_s(self) -> float:
        return min(max(self._deadline - time.monotonic(), 0.0), _VITALS_S)

    def _check_progress(self) -> None:
        """Raise, or move the deadline. Ranks are asked only now, so progress costs them nothing."""
        cluster.check_alive()
        if time.monotonic() < self._deadline:
            return
        answers = self._ask(_ANSWER_TIMEOUT_S)
        _, unfinished = _settled(list(self._ranks), 0)
        pending = [self._ranks[ref] for ref in unfinished]
        # Any one will do: the others may be waiting for it in a collective.
        idle_s = [a.idle_s for rank in pending if isinstance(a := answers[rank], WorkerStatus)]
        left_s = self._timeout_s - min(idle_s, default=self._timeout_s) if pending else _QUICK_S
        if left_s <= 0:
            raise _blame_stall(self._method, self._names, pending, answers, self._timeout_s)
        self._deadline = time.monotonic() + left_s

    def _failure(self, ref: Any, error: BaseException) -> WorkerError:
        cluster.check_alive()
        first = _describe(error)
        is_echo = isinstance(first, _Raised) and first.is_echo
        answers = self._ask(_ANSWER_TIMEOUT_S if is_echo else _COURTESY_S)
        if is_echo and all(isinstance(answer, WorkerStatus) for answer in answers):
            time.sleep(_COURTESY_S)  # a rank that has hung up may not be down just yet
            answers = self._ask(_ANSWER_TIMEOUT_S)
        errors = {self._ranks[ref]: first}
        for other in _settled(list(self._ranks), 0)[0]:
            try:
                ray.get(other, timeout=_QUICK_S)
            except GetTimeoutError:
                continue  # a large result, still on its way
            except RayError as found:
                errors[self._ranks[other]] = _describe(found)
        cluster.check_alive()
        return _blame_failure(self._method, self._names, errors, answers)

    def _ask(self, timeout_s: float) -> list[_Answer]:
        refs = [actor._baton_status.remote(self._method) for actor in self._actors]
        done = set(_settled(refs, timeout_s)[0])
        return [_answer(ref) if ref in done else None for ref in refs]


def how_far(refs: list[Any]) -> str:
    """For a `phase`, with a ref for each worker."""
    return f"{len(_settled(refs, 0)[0]):,} of {len(refs):,} done" if cluster.is_up() else ""


def _settled(refs: list[Any], timeout_s: float) -> tuple[list[Any], list[Any]]:
    return ray.wait(refs, num_returns=len(refs), timeout=timeout_s, fetch_local=False)


def _answer(ref: Any) -> _Answer:
    try:
        return ray.get(ref)
    except RayError as error:
        return found if isinstance(found := _describe(error), _Gone) else None


def _describe(error: BaseException) -> _Raised | _Gone:
    if not isinstance(error, RayTaskError | UnserializableException):
        lines = [line for line in str(error).splitlines() if not line.startswith("\t")]
        return _Gone(" ".join(lines).partition(" Some common causes")[0])
    text = getattr(error, "traceback_str", None) or str(error)
    text = _OWN_FRAMES.sub("", _COLOURS.sub("", text)).strip()
    cause = getattr(error, "cause", None)
    if cause is None or type(cause) is RayError:  # it could not be pickled, or not unpickled
        return _Raised(text.splitlines()[-1], text, None)
    return _Raised(f"{type(cause).__name__}: {cause}".partition("\n")[0], text, cause)


def _blame_failure(
    method: str, names: Sequence[str], errors: Mapping[int, _Raised | _Gone], answers: list[_Answer]
) -> WorkerError:
    """The first cause of one call's `errors`, and not a rank that only suffers from it."""
    raised = {rank: error for rank, error in errors.items() if isinstance(error, _Raised)}
    own = [rank for rank in raised if not raised[rank].is_echo]
    gone = {rank: error for rank, error in errors.items() if isinstance(error, _Gone)}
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
        return (answer.failed_ago_s or 0.0) if isinstance(answer, WorkerStatus) else 0.0

    first = max(sorted(own or raised), key=age_s)
    error = raised[first]
    if isinstance(error.cause, BatonError):  # it has said all that there is to say
        return worker_error(f"{names[first]} failed in {method}: {error.cause}", first, error.cause)
    message = f"{names[first]} raised in {method}: {error.summary}\n\n{error.traceback}"
    return worker_error(message.rstrip(), first, error.cause)


def _blame_stall(
    method: str,
    names: Sequence[str],
    pending: Collection[int],
    answers: list[_Answer],
    timeout_s: float,
) -> WorkerError:
    if gone := _gone(answers):
        return _death(method, names, gone)
    statuses = {
        rank: answer for rank, answer in enumerate(answers) if isinstance(answer, WorkerStatus)
    }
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


def _laggards(
    statuses: Mapping[int, WorkerStatus], pending: Collection[int]
) -> tuple[list[int], str]:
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


def _gone(answers: list[_Answer]) -> dict[int, _Gone]:
    return {rank: answer for rank, answer in enumerate(answers) if isinstance(answer, _Gone)}


def _death(method: str, names: Sequence[str], gone: Mapping[int, _Gone]) -> WorkerError:
    rank = min(gone)
    return worker_error(
        f"{names[rank]} died in {method}.{_likewise(sorted(gone))} Look at its last output and at "
        f"that node's free memory. Ray says: {gone[rank].reason}",
        rank,
    )


def _likewise(ranks: Sequence[int]) -> str:
    others = ", ".join(map(str, ranks[1:9])) + (", ..." if len(ranks) > 9 else "")
    return f" Likewise rank{'s' * (len(ranks) > 2)} {others}." if others else ""
