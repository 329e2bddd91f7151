"""Whole rollouts for files and tables: a few at a time, and without those that are lost."""

import logging
from asyncio import CancelledError
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from time import monotonic
from typing import NamedTuple

from baton.errors import RolloutsLostError
from baton.records import Rollout
from baton.summaries import Ref, RolloutSummary, Stored, load

logger = logging.getLogger(__name__)

# That are held at once. One stored object has groups from all over a step, so with fewer it
# would be fetched more often.
_TOKENS = 2**19
TIMEOUT_S = 20.0
# A node that does not answer may hold hundreds of objects, until Ray gives it up.
_LATER_TIMEOUT_S, _LATER_FOR_S = 1.0, 120.0


class _Fetched(NamedTuple):
    done: Future[Sequence[Rollout]]

    def future(self) -> Future[Sequence[Rollout]]:
        return self.done


class Fetcher:
    """Says once that some rollouts are lost. The run has learnt from them, and goes on."""

    def __init__(self, is_cancelled: Callable[[], bool]) -> None:
        self._is_cancelled, self._has_warned = is_cancelled, False
        self._impatient_until = 0.0

    def whole(self, summaries: Sequence[RolloutSummary]) -> Iterator[Rollout]:
        """In the order given."""
        first = tokens = 0
        for end, summary in enumerate(summaries, 1):
            tokens += summary.prompt_length + summary.length
            is_between_groups = end == len(summaries) or summaries[end].group != summary.group
            if end == len(summaries) or (tokens >= _TOKENS and is_between_groups):
                for rollout in self._some(summaries[first:end]):
                    self._check()
                    yield rollout
                first, tokens = end, 0

    def _some(self, summaries: Sequence[RolloutSummary]) -> Iterator[Rollout]:
        places, found = defaultdict[Ref, list[int]](list), dict[int, Rollout]()
        for place, summary in enumerate(summaries):
            places[summary.stored.ref].append(place)
        for ref, own in places.items():
            self._check()
            try:
                found |= zip(own, self._load(ref, [summaries[p] for p in own]), strict=True)
            except RolloutsLostError as error:
                if not (self._has_warned or self._is_cancelled()):
                    self._has_warned = True
                    text = "%s\nFiles and tables lack those responses. The metrics cover them."
                    logger.warning(text, error)
        return (found.pop(place) for place in sorted(found))

    def _load(self, ref: Ref, summaries: Sequence[RolloutSummary]) -> list[Rollout]:
        """`load` alone would wait far longer."""
        fetched, is_patient = _Fetched(ref.future()), monotonic() >= self._impatient_until
        try:
            fetched.done.exception(timeout_s := TIMEOUT_S if is_patient else _LATER_TIMEOUT_S)
        except TimeoutError:
            if is_patient:
                self._impatient_until = monotonic() + _LATER_FOR_S
            text = f"The node that holds some rollouts has not answered for {timeout_s:g} s."
            raise RolloutsLostError(text) from None
        return load([s._replace(stored=Stored(fetched, s.stored.place)) for s in summaries])

    def _check(self) -> None:
        if self._is_cancelled():
            raise CancelledError
