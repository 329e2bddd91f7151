"""The ranks that save or load together. One rank's failure is raised on all of them."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from baton.errors import CheckpointError

T = TypeVar("T")
R = TypeVar("R")

_TIMEOUT = timedelta(hours=2)  # for the slowest rank's files


def rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


class CheckpointGroup:
    """The ranks of a checkpoint, on a gloo group that a thread can use while training goes on.

    They call the group itself, which, unlike `dist.gather_object`, still works once a script
    has ended with `destroy_process_group`.
    """

    def __init__(self) -> None:
        self.rank, self.size = rank_and_size()
        self._group: Any = None
        if self.size > 1:
            self._group = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    def decide(self, each: Callable[[], T], first: Callable[[list[T]], Sequence[R]]) -> R:
        """All ranks run `each`. From their results, rank 0 makes an answer for each of them."""
        if self.size == 1:
            return first([each()])[0]
        answer = self._attempt(each)
        if self.rank == 0:
            others = range(1, self.size)
            results = [answer, *map(self._receive, others)]
            failure = next((result for result in results if isinstance(result, Exception)), None)
            answers = failure or self._attempt(lambda: list(first(results)))
            if isinstance(answers, Exception):
                answers = [answers] * self.size
            for rank in others:
                self._send(answers[rank], rank)
            answer = answers[0]
        else:
            self._send(answer, 0)
            answer = self._receive(0)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def all(self, each: Callable[[], object]) -> None:
        """Return once `each` has succeeded on every rank."""

        def without_result() -> None:
            each()

        self.decide(without_result, lambda _: [None] * self.size)

    def first(self, work: Callable[[], R]) -> R:
        """Rank 0's result, once all ranks have come here."""
        return self.decide(lambda: None, lambda _: [work()] * self.size)

    def _attempt(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except CheckpointError as error:
            return error
        except Exception as error:
            failure = (
                OSError(f"on rank {self.rank}, {error}")
                if isinstance(error, OSError)
                else CheckpointError(f"Rank {self.rank} raised {type(error).__name__}: {error}")
            )
            failure.__cause__ = error
            return failure

    def _send(self, value: Any, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        with suppress(RuntimeError):  # the next message from that rank reports its loss
            for tensor in (torch.tensor([len(data)], device="cpu"), data):
                self._group.send([tensor], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        """A rank that is lost gives an error, as one that failed does."""
        try:
            size = torch.zeros(1, dtype=torch.int64, device="cpu")
            self._group.recv([size], rank, 0).wait()
            data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
            self._group.recv([data], rank, 0).wait()
        except RuntimeError as error:
            return OSError(f"rank {rank} has died or does not answer ({error})")
        return pickle.loads(data.numpy().data)
