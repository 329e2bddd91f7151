"""Results that may not be there yet, whichever kind of group made them."""

from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import dataclass
from typing import Any

Arguments = tuple[Sequence[Any], Mapping[str, Any]]  # args and kwargs


@dataclass(frozen=True, slots=True, eq=False)
class Ready:
    """What a group in this process returns where a Ray group returns an `ObjectRef`."""

    value: Any


class Deferred:
    """An argument that a registered method receives as the result of its `get()`."""

    def get(self) -> Any:
        raise NotImplementedError


def is_ref(value: object) -> bool:
    kind = type(value)
    return kind is Ready or (kind.__name__ == "ObjectRef" and kind.__module__.startswith("ray"))


def fetch(refs: Sequence[Any]) -> list[Any]:
    """The values of `refs`, in any process. It has no deadline: a driver uses `group.resolve`."""
    futures = {ref: ref.future() for ref in refs if not isinstance(ref, Ready)}
    # The ranks that a failed rank has left in a collective never answer.
    for future in wait(futures.values(), return_when=FIRST_EXCEPTION).done:
        future.result()
    return [ref.value if isinstance(ref, Ready) else futures[ref].result() for ref in refs]


def has_futures(arguments: Arguments) -> bool:
    args, kwargs = arguments
    return any(is_ref(value) or isinstance(value, Deferred) for value in (*args, *kwargs.values()))


def materialize(arguments: Arguments, *, deferred: bool) -> Arguments:
    """Replace each argument that is a ref, and with `deferred` each `Deferred`, by its value."""

    def value_of(value: Any) -> Any:
        if is_ref(value):
            return fetch([value])[0]
        return value.get() if deferred and isinstance(value, Deferred) else value

    args, kwargs = arguments
    return [value_of(arg) for arg in args], {key: value_of(arg) for key, arg in kwargs.items()}
