"""Wait for one call on a group, and name the rank at fault if it fails or stalls."""

import asyncio
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError, UnserializableException

from baton.controller import blame
from baton.controller.activity import Status
from baton.controller.blame import Answer, Gone, Raised
from baton.controller.ray import vitals
from baton.errors import WorkerError

_QUICK_S = 0.1
_ANSWER_TIMEOUT_S = 5.0
_COURTESY_S = 1.0  # to hear of an earlier cause than the error in hand
_VITALS_S = 1.0  # between looks at the cluster's own processes
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_OWN_FRAMES = re.compile(r'  File ".*controller/(ray/host|activity)\.py".*\n(    .*\n)*')


class Watch:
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
        values = {}
        while pending := [ref for ref in refs if ref not in values]:
            done, _ = ray.wait(pending, timeout=self._left_s(), fetch_local=False)
            if not done:
                self._check_progress()
                continue
            try:
                values[done[0]] = ray.get(done[0], timeout=max(self._timeout_s, _ANSWER_TIMEOUT_S))
            except RayError as error:
                raise self._failure(done[0], error) from None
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
                if not future.cancel() and not future.cancelled():
                    future.exception()  # or asyncio logs the other ranks' errors

    def _left_s(self) -> float:
        return min(max(self._deadline - time.monotonic(), 0.0), _VITALS_S)

    def _check_progress(self) -> None:
        """Raise, or move the deadline. Ranks are asked only now, so progress costs them nothing."""
        vitals.check()
        if time.monotonic() < self._deadline:
            return
        answers = self._ask(_ANSWER_TIMEOUT_S)
        _, unfinished = _settled(list(self._ranks), 0)
        pending = [self._ranks[ref] for ref in unfinished]
        # Any one will do: the others may be waiting for it in a collective.
        idle_s = [a.idle_s for rank in pending if isinstance(a := answers[rank], Status)]
        left_s = self._timeout_s - min(idle_s, default=self._timeout_s) if pending else _QUICK_S
        if left_s <= 0:
            raise blame.for_stall(self._method, self._names, pending, answers, self._timeout_s)
        self._deadline = time.monotonic() + left_s

    def _failure(self, ref: Any, error: BaseException) -> WorkerError:
        vitals.check()
        first = _describe(error)
        is_echo = isinstance(first, Raised) and first.is_echo
        answers = self._ask(_ANSWER_TIMEOUT_S if is_echo else _COURTESY_S)
        if is_echo and all(isinstance(answer, Status) for answer in answers):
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
        vitals.check()
        return blame.for_failure(self._method, self._names, errors, answers)

    def _ask(self, timeout_s: float) -> list[Answer]:
        refs = [actor._baton_status.remote(self._method) for actor in self._actors]
        done, _ = _settled(refs, timeout_s)
        return [_answer(ref) if ref in done else None for ref in refs]


def _settled(refs: list[Any], timeout_s: float) -> tuple[list[Any], list[Any]]:
    return ray.wait(refs, num_returns=len(refs), timeout=timeout_s, fetch_local=False)


def _answer(ref: Any) -> Answer:
    try:
        return ray.get(ref)
    except RayError as error:
        return found if isinstance(found := _describe(error), Gone) else None


def _describe(error: BaseException) -> Raised | Gone:
    if not isinstance(error, RayTaskError | UnserializableException):
        lines = [line for line in str(error).splitlines() if not line.startswith("\t")]
        return Gone(" ".join(lines).partition(" Some common causes")[0])
    text = getattr(error, "traceback_str", None) or str(error)
    text = _OWN_FRAMES.sub("", _COLOURS.sub("", text)).strip()
    cause = getattr(error, "cause", None)
    if cause is None or type(cause) is RayError:  # it could not be pickled, or not unpickled
        return Raised(text.splitlines()[-1], text, None)
    return Raised(f"{type(cause).__name__}: {cause}".partition("\n")[0], text, cause)
