"""A number for each token, in a few bytes where a tuple takes up to 40."""

from array import array
from collections.abc import Callable, Iterable
from itertools import islice
from operator import eq, ge, gt, le, lt, ne
from struct import Struct
from typing import Any, ClassVar, Self


def _as_for_tuples(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    of_arrays = getattr(array, f"__{compare.__name__}__")

    def method(own: Any, other: Any) -> Any:
        if isinstance(other, tuple):  # no later number has a say
            return compare(tuple(islice(own, len(other) + 1)), other)
        return of_arrays(own, other)

    return method


class _Array(array):
    """It compares, hashes, slices and joins as the tuple of its numbers does, and is never changed.

    NumPy reads it without a copy, and its pickle is its bytes. Joined to a tuple, it gives a tuple.
    """

    __slots__ = ()
    _TYPE: ClassVar[str]

    def __new__(cls, values: Iterable[Any] = ()) -> Self:
        """`values` may also be the bytes of such numbers."""
        if type(values) is cls:
            return values
        if isinstance(values, tuple | list):  # which an array reads three times as slowly
            values = Struct(f"{len(values)}{cls._TYPE}").pack(*values)
        return super().__new__(cls, cls._TYPE, values)

    def __getitem__(self, place: Any) -> Any:
        found = super().__getitem__(place)
        return array.__new__(type(self), self._TYPE, found) if type(place) is slice else found

    def __add__(self, other: Any) -> Any:
        if isinstance(other, tuple):
            return (*self, *other) if other else self
        return type(self)(super().__add__(other))

    def __radd__(self, other: tuple[Any, ...]) -> Any:
        return (*other, *self) if other else self

    def __mul__(self, times: int) -> Self:
        return type(self)(super().__mul__(times))

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    __iadd__, __imul__ = __add__, __mul__  # an array's own would change it in place
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_as_for_tuples, (eq, ne, lt, le, gt, ge))


class Ints(_Array):
    """Token ids or versions, as int32."""

    __slots__ = ()
    _TYPE = "i"


class Floats(_Array):
    """As float32, in which samplers and learners work them out."""

    __slots__ = ()
    _TYPE = "f"


class Mask(_Array):
    """Zeros and ones."""

    __slots__ = ()
    _TYPE = "B"

    def count(self, value: int) -> int:
        return self.tobytes().count(value)
