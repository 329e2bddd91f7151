"""The ranks that save or load together. One rank's failure is raised on all of them."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from baton.errors import CheckpointError

T = TypeVar("T")
R = TypeVar("R")

_TIMEOUT = timedelta(hours=2)  # for the slowest rank's files


def rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


class Peers:
    """They talk over a gloo group of their own, so a thread can use it while training goes on."""

    def __init__(self) -> None:
        self.rank, self.size = rank_and_size()
        self._group: Any = None
        if self.size > 1:
            self._group = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    def decide(self, each: Callable[[], T], first: Callable[[list[T]], Sequence[R]]) -> R:
        """All ranks run `each`. From their results, rank 0 makes an answer for each of them."""
        if self.size == 1:
            return first([each()])[0]
        results: Any = [None] * self.size if self.rank == 0 else None
        dist.gather_object(self._attempt(each), results, dst=0, group=self._group)
        answers = None
        if self.rank == 0:
            failure = next((result for result in results if isinstance(result, Exception)), None)
            answers = failure or self._attempt(lambda: list(first(results)))
            if isinstance(answers, Exception):
                answers = [answers] * self.size
        mine: list[Any] = [None]
        dist.scatter_object_list(mine, answers, src=0, group=self._group)
        if isinstance(mine[0], Exception):
            raise mine[0]
        return mine[0]

    def all(self, each: Callable[[], object]) -> None:
        """Return once `each` has succeeded on every rank."""
        self.decide(each, lambda _: [None] * self.size)

    def first(self, work: Callable[[], R]) -> R:
        """Rank 0's result, once all ranks have come here."""
        return self.decide(lambda: None, lambda _: [work()] * self.size)

    def _attempt(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except CheckpointError as error:
            return error
        except OSError as error:
            return OSError(f"on rank {self.rank}, {error}")
        except Exception as error:
            return CheckpointError(f"Rank {self.rank} raised {type(error).__name__}: {error}")
