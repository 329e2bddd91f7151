"""What every group of workers offers, wherever its ranks run."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from baton.controller.dispatch import Dispatch, Registration, registration_of, spread
from baton.controller.futures import Arguments
from baton.errors import suggestion

log = logging.getLogger(__name__)
Calls = Mapping[int, Arguments]  # by rank


class WorkerGroup(ABC):
    """Ranks that one driver calls together. A registered method is `group.method(...)`."""

    nodes: list[str]  # the node of each rank; a node's ranks are adjacent
    _registered: Mapping[str, Registration] = {}

    @property
    def world_size(self) -> int:
        return len(self.nodes)

    @property
    @abstractmethod
    def pids(self) -> list[int]:
        """Each rank's process id, on that rank's node."""

    @abstractmethod
    def resolve(self, refs: Sequence[Any]) -> list[Any]:
        """Wait for the results of a non-blocking call, watched like a blocking one."""

    @abstractmethod
    def init_process_group(self) -> None:
        """Start `torch.distributed` on every rank."""

    @abstractmethod
    def close(self) -> None:
        """End the workers, and return once they are gone."""

    @abstractmethod
    def _submit(self, method: str, calls: Calls) -> list[Any]:
        """Start the calls, and return their refs."""

    @abstractmethod
    def _run(self, method: str, calls: Calls) -> list[Any]:
        """Make the calls, and return their values."""

    @abstractmethod
    async def _run_async(self, method: str, calls: Calls, *, blocking: bool = True) -> list[Any]:
        """`_run`, or else `_submit`, for a caller on an event loop."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        # Methods bound in advance would form a cycle, and a dropped group would keep its workers.
        self._registration(name)
        return partial(self._call_sync, name)

    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """`group.method(...)` without blocking the event loop."""
        calls, collect = self._dispatch(method, args, kwargs)
        blocking = self._registered[method].blocking
        return collect(await self._run_async(method, calls, blocking=blocking))

    async def call_rank(self, rank: int, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call any method on one rank, without blocking the event loop."""
        if not 0 <= rank < self.world_size:
            raise ValueError(f"There is no rank {rank}. Give 0 to {self.world_size - 1}.")
        return (await self._run_async(method, {rank: (args, kwargs)}))[0]

    def execute_all_sync(self, method_name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call any method on each rank. If all arguments are lists by rank, each gets its own."""
        return self._run(method_name, dict(enumerate(spread((args, kwargs), self.world_size))))

    def execute_all_async(self, method_name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._submit(method_name, dict(enumerate(spread((args, kwargs), self.world_size))))

    def execute_rank_zero_sync(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(method_name, {0: (args, kwargs)})[0]

    def execute_rank_zero_async(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._submit(method_name, {0: (args, kwargs)})[0]

    execute_all = execute_all_async
    execute_rank_zero = execute_rank_zero_async

    def _bind(self, methods: Mapping[str, object]) -> None:
        found = {name: registration_of(method) for name, method in methods.items()}
        self._registered = {name: entry for name, entry in found.items() if entry is not None}
        for name in self._registered.keys() & {*dir(type(self)), "nodes"}:
            log.warning(
                f"group.{name} is the group's own, and hides the registered method of that name. "
                f"Rename the method, or use `await group.call({name!r})`."
            )

    def _registration(self, name: str) -> Registration:
        if name not in self._registered:
            raise AttributeError(
                f"The group has no registered method {name}.{suggestion(name, self._registered)} "
                "Mark a worker's method with @register(), or call it through execute_all_sync."
            )
        return self._registered[name]

    def _call_sync(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        calls, collect = self._dispatch(method, args, kwargs)
        run = self._run if self._registered[method].blocking else self._submit
        return collect(run(method, calls))

    def _dispatch(
        self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Calls, Callable[[list[Any]], Any]]:
        """Each rank's arguments, and the function that joins the ranks' outputs."""
        registration = self._registration(method)
        mode = registration.mode
        args, kwargs, *own_collect = mode.dispatch_fn(self, *args, **kwargs)
        collect = partial(own_collect[0] if own_collect else mode.collect_fn, self)
        shares = spread((args, kwargs), self.world_size)
        if not registration.rank_zero:
            return dict(enumerate(shares)), collect
        as_given = mode in (Dispatch.ALL_TO_ALL, Dispatch.RANK_ZERO)
        return {0: (args, kwargs) if as_given else shares[0]}, lambda outputs: collect(outputs[0])
