"""Run reward calls in this process, where a debugger can stop in them. Nothing times out."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from functools import cached_property
from typing import Any

from baton.errors import ConfigError, RewardError
from baton.records import Score
from baton.rewards.function import Call, Function, Signature, Task


class Inline:
    """Stands in for `Pool` when reward.workers is 0."""

    def __init__(self, targets: Sequence[str | Callable[..., Any]], kwargs: dict[str, Any]) -> None:
        self._targets = targets
        self._kwargs = kwargs

    def start(self) -> None:
        pass

    def close(self) -> None:
        pass

    def signatures(self) -> list[Signature]:
        return [function.signature for function in self._functions]

    async def loaded(self) -> None:
        pass

    def submit(self, tasks: Sequence[Task]) -> list[Future[list[Score]]]:
        """For plain functions only."""
        futures: list[Future[list[Score]]] = [Future() for _ in tasks]
        for future, task in zip(futures, tasks, strict=True):
            future.set_result(self._start(task).scores())
        return futures

    async def run(self, tasks: Sequence[Task]) -> list[list[Score]]:
        results = []
        for task in tasks:
            call = self._start(task)
            if call.is_pending:
                await call.finish()
            results.append(call.scores())
        return results

    @cached_property
    def _functions(self) -> list[Function]:
        try:
            return [Function(target, self._kwargs) for target in self._targets]
        except ConfigError as error:
            raise RewardError(str(error)) from error

    def _start(self, task: Task) -> Call:
        # A function in a worker changes only its own copy of the row, and so does one here.
        return self._functions[task.function].start(deepcopy(task.arguments), task.rows)
