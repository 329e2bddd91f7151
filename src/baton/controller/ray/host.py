"""The Ray actor that holds a worker, keeps its calls in order, and answers while it is stuck."""

import asyncio
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import ray

from baton.controller.activity import Activity, Status
from baton.controller.dispatch import bound_method, methods_of, wants_values
from baton.controller.futures import Arguments, has_futures, materialize
from baton.controller.worker import Worker

SIDE_CHANNEL = "baton_side"
# The caller, how many calls it has sent before, the method, and its arguments. One tuple, as Ray
# would hold back a call whose argument is a ref, and drop it if that ref fails.
Request = tuple[str | None, int, str, Arguments]


class _Host:
    def __init__(self) -> None:
        self._worker: Any = None
        self._activity = Activity(__file__)

    def _baton_apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run `function` on the worker's thread, to which torch ties the current device."""
        return self._activity.run(function, *args)

    def _baton_construct(self, cls: type, arguments: Arguments) -> None:
        self._worker = self._activity.run(_invoke, cls, arguments)

    @ray.method(concurrency_group=SIDE_CHANNEL)
    def _baton_status(self, method: str) -> Status:
        return self._activity.status(method)

    @ray.method(concurrency_group=SIDE_CHANNEL)
    def _baton_aside(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


class _PlainHost(_Host):
    """Ray runs its calls one by one, in order."""

    def _baton_call(self, request: Request) -> Any:
        _, _, name, arguments = request
        try:
            return self._activity.run(_invoke, bound_method(self._worker, name), arguments)
        except BaseException:
            self._activity.note_failure(name)
            raise
        finally:
            Worker.report_progress()  # for the calls that queue behind it


class _AsyncHost(_Host):
    """Ray delivers its calls in any order: a small one overtakes a large one."""

    def __init__(self) -> None:
        super().__init__()
        self._started: dict[str | None, int] = {}
        self._turns: dict[tuple[str | None, int], asyncio.Event] = {}

    def _baton_construct(self, cls: type, arguments: Arguments) -> None:
        try:
            super()._baton_construct(cls, arguments)
        except BaseException as error:
            _refuse_exit(error)
            raise

    async def _baton_call(self, request: Request) -> Any:
        caller, number, name, arguments = request
        if caller is not None and number > self._started.get(caller, 0):
            await self._turns.setdefault((caller, number), asyncio.Event()).wait()
        try:
            try:
                method = bound_method(self._worker, name)
                if has_futures(arguments):  # they may be results of this very loop
                    arguments = await asyncio.to_thread(
                        self._activity.run, materialize, arguments, deferred=wants_values(method)
                    )
            finally:
                self._started[caller] = number + 1
                if turn := self._turns.pop((caller, number + 1), None):
                    turn.set()
            result = self._activity.run(method, *arguments[0], **arguments[1])
            return await self._activity.follow(result) if inspect.iscoroutine(result) else result
        except BaseException as error:
            self._activity.note_failure(name)
            _refuse_exit(error)
            raise


def host_class(cls: type) -> Any:
    """An actor class with the name and methods of `cls`, so that plain handles work too."""
    methods = methods_of(cls)
    is_async = any(map(inspect.iscoroutinefunction, methods.values()))
    return _host_class(cls.__name__, tuple(methods), is_async)


@cache
def _host_class(title: str, methods: tuple[str, ...], is_async: bool) -> Any:
    def forward(name: str) -> Callable[..., Any]:
        def plain(self: Any, *args: Any, **kwargs: Any) -> Any:
            return self._baton_call((None, 0, name, (args, kwargs)))

        async def awaited(self: Any, *args: Any, **kwargs: Any) -> Any:
            return await self._baton_call((None, 0, name, (args, kwargs)))

        method = awaited if is_async else plain
        method.__name__ = name
        return method

    members = {name: forward(name) for name in methods}
    host = type(title, (_AsyncHost if is_async else _PlainHost,), members)
    return ray.remote(concurrency_groups={SIDE_CHANNEL: 1})(host)


def _refuse_exit(error: BaseException) -> None:
    # These would stop the event loop and leave the process alive, with no call answered.
    if isinstance(error, SystemExit | KeyboardInterrupt):
        raise RuntimeError(f"The worker tried to exit, with {error!r}.") from error


def _invoke(method: Callable[..., Any], arguments: Arguments) -> Any:
    args, kwargs = materialize(arguments, deferred=wants_values(method))
    return method(*args, **kwargs)
