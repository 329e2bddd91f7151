"""Dispatch modes, which spread a call over a group's ranks, and the refs that a call can return."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

Arguments = tuple[Sequence[Any], Mapping[str, Any]]  # args and kwargs
# (group, *args, **kwargs) -> (args, kwargs), each value a list by rank. A third item is a collect
# function for that call alone.
DispatchFn = Callable[..., tuple[Any, ...]]
CollectFn = Callable[[Any, Any], Any]  # (group, outputs)
_Method = TypeVar("_Method", bound=Callable[..., Any])
REGISTRATION = "_baton_registration"


@dataclass(frozen=True, slots=True, repr=False)
class Mode:
    """A dispatch mode: how arguments are spread over the ranks, and their results joined."""

    name: str
    dispatch_fn: DispatchFn
    collect_fn: CollectFn

    def __repr__(self) -> str:
        return f"Dispatch.{self.name}"


def _as_given(group: Any, /, *args: Any, **kwargs: Any) -> Arguments:
    return args, kwargs


def _to_all(group: Any, /, *args: Any, **kwargs: Any) -> Arguments:
    size = group.world_size
    return [[arg] * size for arg in args], {key: [arg] * size for key, arg in kwargs.items()}


def _one_each(group: Any, /, *args: Any, **kwargs: Any) -> Arguments:
    for name, arg in (*enumerate(args), *kwargs.items()):
        if not isinstance(arg, list | tuple) or len(arg) != group.world_size:
            found = f"has {len(arg)}" if isinstance(arg, list | tuple) else "is not a list"
            raise ValueError(
                f"With Dispatch.DP_COMPUTE each argument is a list of {group.world_size} items, "
                f"one a rank, but argument {name!r} {found}. To send every rank the same value, "
                "use Dispatch.ONE_TO_ALL."
            )
    return [list(arg) for arg in args], {key: list(arg) for key, arg in kwargs.items()}


def _by_rank(group: Any, outputs: Any) -> Any:
    return outputs


class Dispatch:
    """The dispatch modes. `register_dispatch_mode` adds more."""

    ONE_TO_ALL = Mode("ONE_TO_ALL", _to_all, _by_rank)
    ALL_TO_ALL = Mode("ALL_TO_ALL", _as_given, _by_rank)
    RANK_ZERO = Mode("RANK_ZERO", _as_given, _by_rank)
    DP_COMPUTE = Mode("DP_COMPUTE", _one_each, _by_rank)
    # The module `batches` adds these.
    DP_COMPUTE_PROTO: Mode
    DP_COMPUTE_PROTO_WITH_FUNC: Mode
    DP_COMPUTE_METRIC: Mode


class Execute(Enum):
    """Which ranks run a method."""

    ALL = 0
    RANK_ZERO = 1


@dataclass(frozen=True, slots=True)
class Registration:
    """What `register` has said about a method."""

    mode: Mode
    rank_zero: bool
    blocking: bool
    materialize_futures: bool


def register_dispatch_mode(
    dispatch_mode_name: str, dispatch_fn: DispatchFn, collect_fn: CollectFn
) -> None:
    """Add a mode, which is then `Dispatch.<NAME>`."""
    name = dispatch_mode_name.upper()
    if hasattr(Dispatch, name):
        raise ValueError(f"Dispatch.{name} exists already. Give the new mode another name.")
    setattr(Dispatch, name, Mode(name, dispatch_fn, collect_fn))


def register(
    dispatch_mode: Mode | Mapping[str, Callable[..., Any]] = Dispatch.ALL_TO_ALL,
    execute_mode: Execute = Execute.ALL,
    blocking: bool = True,
    materialize_futures: bool = True,
) -> Callable[[_Method], _Method]:
    """Make a worker's method, plain or async, callable as `group.method(...)`."""
    mode = dispatch_mode
    if isinstance(mode, Mapping) and {"dispatch_fn", "collect_fn"} <= mode.keys():
        mode = Mode("CUSTOM", mode["dispatch_fn"], mode["collect_fn"])
    if not isinstance(mode, Mode):
        raise TypeError(
            f"dispatch_mode is {mode!r}. Write @register(), with brackets, and give it a member "
            "of Dispatch or a dict with dispatch_fn and collect_fn."
        )
    if not isinstance(execute_mode, Execute):
        raise TypeError(f"execute_mode is {execute_mode!r}. Give Execute.ALL or Execute.RANK_ZERO.")
    rank_zero = execute_mode is Execute.RANK_ZERO or mode is Dispatch.RANK_ZERO
    if rank_zero and mode.name.startswith("DP_COMPUTE"):
        raise ValueError(
            f"{mode} gives each rank a share, and Execute.RANK_ZERO would drop all but the first. "
            "Use Execute.ALL or Dispatch.ONE_TO_ALL."
        )
    registration = Registration(mode, rank_zero, blocking, materialize_futures)

    def mark(method: _Method) -> _Method:
        setattr(method, REGISTRATION, registration)
        return method

    return mark


def registration_of(method: object) -> Registration | None:
    return getattr(method, REGISTRATION, None)


def wants_values(method: object) -> bool:
    """Whether `Deferred` arguments are resolved before `method` sees them."""
    registration = registration_of(method)
    return registration is not None and registration.materialize_futures


def methods_of(cls: type) -> dict[str, Callable[..., Any]]:
    """Every method that a group can call, registered or not."""
    members = inspect.getmembers(cls, inspect.isroutine)
    return {name: method for name, method in members if not name.startswith("__")}


def bound_method(worker: object, name: str) -> Callable[..., Any]:
    if name == "__ray_call__":  # Ray's name for running `function(worker, ...)`
        return lambda function, /, *args, **kwargs: function(worker, *args, **kwargs)
    return getattr(worker, name)


def spread(arguments: Arguments, size: int) -> list[Arguments]:
    """Each rank's arguments: its items if all are lists of `size`, and else all of them whole."""
    args, kwargs = arguments
    if all(isinstance(arg, list) and len(arg) == size for arg in (*args, *kwargs.values())):
        return [
            ([arg[rank] for arg in args], {key: arg[rank] for key, arg in kwargs.items()})
            for rank in range(size)
        ]
    return [arguments] * size


@dataclass(frozen=True, slots=True, eq=False)
class LocalRef:
    """What a group in this process returns where a Ray group returns an `ObjectRef`."""

    _future: Future[Any]

    @classmethod
    def of(cls, value: Any) -> "LocalRef":
        ref = cls(Future())
        ref._future.set_result(value)
        return ref

    def future(self) -> Future[Any]:
        return self._future

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalRef.of, (self._future.result(),)


class Deferred:
    """An argument that a registered method receives as the result of its `get()`."""

    def get(self) -> Any:
        raise NotImplementedError


def is_ref(value: object) -> bool:
    kind = type(value)
    return kind is LocalRef or (kind.__name__ == "ObjectRef" and kind.__module__.startswith("ray"))


def fetch(refs: Sequence[Any]) -> list[Any]:
    """The values of `refs`, in any process. It has no deadline: a driver uses `group.resolve`."""
    futures = [ref.future() for ref in refs]
    # The ranks that a failed rank has left in a collective never answer.
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]


def materialize(arguments: Arguments, *, deferred: bool) -> Arguments:
    """Replace each argument that is a ref, and with `deferred` each `Deferred`, by its value."""

    def value_of(value: Any) -> Any:
        if is_ref(value):
            return fetch([value])[0]
        return value.get() if deferred and isinstance(value, Deferred) else value

    args, kwargs = arguments
    return [value_of(arg) for arg in args], {key: value_of(arg) for key, arg in kwargs.items()}
