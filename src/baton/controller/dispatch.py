"""How a call on a group is spread over its ranks, and how their results are joined."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, TypeVar

from baton.controller.futures import Arguments

# (group, *args, **kwargs) -> (args, kwargs), each value a list by rank. A third item is a collect
# function for that call alone.
DispatchFn = Callable[..., tuple[Any, ...]]
CollectFn = Callable[[Any, Any], Any]  # (group, outputs)
_Method = TypeVar("_Method", bound=Callable[..., Any])
_MARK = "_baton_registration"


@dataclass(frozen=True, slots=True, repr=False)
class Mode:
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


def _batch_step(name: str, step: int, /, *args: Any, **kwargs: Any) -> Any:
    from baton.controller.batches import BATCH_MODES

    return BATCH_MODES[name][step](*args, **kwargs)


def _batch_mode(name: str) -> Mode:
    return Mode(name, partial(_batch_step, name, 0), partial(_batch_step, name, 1))


class Dispatch:
    """The dispatch modes. `register_dispatch_mode` adds more."""

    ONE_TO_ALL = Mode("ONE_TO_ALL", _to_all, _by_rank)
    ALL_TO_ALL = Mode("ALL_TO_ALL", _as_given, _by_rank)
    RANK_ZERO = Mode("RANK_ZERO", _as_given, _by_rank)
    DP_COMPUTE = Mode("DP_COMPUTE", _one_each, _by_rank)
    DP_COMPUTE_PROTO = _batch_mode("DP_COMPUTE_PROTO")
    DP_COMPUTE_PROTO_WITH_FUNC = _batch_mode("DP_COMPUTE_PROTO_WITH_FUNC")
    DP_COMPUTE_METRIC = _batch_mode("DP_COMPUTE_METRIC")


class Execute(Enum):
    ALL = 0
    RANK_ZERO = 1


@dataclass(frozen=True, slots=True)
class Registration:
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
        setattr(method, _MARK, registration)
        return method

    return mark


def registration_of(method: object) -> Registration | None:
    return getattr(method, _MARK, None)


def copy_registration(source: object, target: object) -> None:
    setattr(target, _MARK, registration_of(source))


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
    """When every argument is a list of `size` items, rank i gets item i. Else each gets all."""
    args, kwargs = arguments
    if all(isinstance(arg, list) and len(arg) == size for arg in (*args, *kwargs.values())):
        return [
            ([arg[rank] for arg in args], {key: arg[rank] for key, arg in kwargs.items()})
            for rank in range(size)
        ]
    return [arguments] * size
