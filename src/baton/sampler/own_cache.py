"""Select, join and pad the rows of a model's own cache, of whatever class it is.

A cache is read as a tree of attributes, whose tensors have a row for each sequence. transformers'
own methods cannot join two caches, and many a family's cache inherits ones that miss its state.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

Cache = dict[str, Any]  # by the name of the model's argument
Path = tuple[Any, ...]


class Layout(NamedTuple):
    """The parts of a cache that change with the number of its tokens."""

    axes: dict[Path, int]  # of the tensors that have an entry for each token
    counters: frozenset[Path]


NO_LAYOUT = Layout({}, frozenset())


def _leaves(holder: Any, path: Path = (), seen: Any = None) -> Iterator[tuple[Path, Any, Any]]:
    """Each value's path, and the dict or list that holds it with its key there."""
    seen = set() if seen is None else seen
    if id(holder) in seen:
        return
    seen.add(id(holder))
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        if type(holder[key]) is tuple:
            holder[key] = list(holder[key])
        value = holder[key]
        if isinstance(value, dict | list):
            yield from _leaves(value, (*path, key), seen)
        elif isinstance(value, Tensor | int):
            yield (*path, key), holder, key
        elif hasattr(value, "__dict__") and not isinstance(value, _NO_STATE):
            yield from _leaves(vars(value), (*path, key), seen)


_NO_STATE = (type, nn.Module, PreTrainedConfig)


def _values(cache: Cache) -> dict[Path, Any]:
    return {path: holder[key] for path, holder, key in _leaves(cache)}


def _has_rows(value: Any, rows: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (rows,)


def size_of(cache: Cache) -> int:
    return sum(value.nbytes for value in _values(cache).values() if isinstance(value, Tensor))


def layout_of(short: Cache, long: Cache, lengths: tuple[int, int]) -> Layout | None:
    """From one sequence's cache at two lengths. None if its entries are not one for each token."""
    first, second = _values(short), _values(long)
    # These hold the tokens of an unfinished group, and groups may be longer than any probe.
    if first.keys() != second.keys() or any("compression_tails" in path for path in first):
        return None
    axes, counters = {}, set()
    for path, value in first.items():
        if isinstance(value, Tensor) and value.ndim:
            sizes = zip(value.shape, second[path].shape, strict=True)
            if grown := [axis for axis, (few, many) in enumerate(sizes) if few != many]:
                if len(grown) > 1 or not grown[0] or value.shape[grown[0]] != lengths[0]:
                    return None
                axes[path] = grown[0]
        elif (value, second[path]) == lengths:
            counters.add(path)
        elif value != second[path]:
            return None
    return Layout(axes, frozenset(counters))


def kinds_of(layout: Layout) -> list[list[Path]]:
    """The tensors with an entry for each token, together where only their numbers differ."""
    kinds: dict[Path, list[Path]] = {}
    for path in layout.axes:
        kinds.setdefault(tuple(key for key in path if isinstance(key, str)), []).append(path)
    return list(kinds.values())


def spoil(cache: Cache, paths: list[Path]) -> None:
    """Fill these tensors with NaN, which shows in all that is computed from them."""
    for path, holder, key in _leaves(cache):
        if path in paths and holder[key].is_floating_point():
            holder[key] = torch.full_like(holder[key], torch.nan)


def outline(cache: Cache, rows: int, layout: Layout) -> dict[Path, Any]:
    """What must be equal in two caches, for them to be joined once they have the same width."""
    found: dict[Path, Any] = {}
    for path, value in _values(cache).items():
        if isinstance(value, Tensor):
            free = (0 if _has_rows(value, rows) else None, layout.axes.get(path))
            found[path] = [size for axis, size in enumerate(value.shape) if axis not in free]
        elif path not in layout.counters:
            found[path] = value
    return found


def select(cache: Cache, rows: int, chosen: Tensor) -> None:
    for _, holder, key in _leaves(cache):
        if _has_rows(holder[key], rows):
            holder[key] = holder[key].index_select(0, chosen)


def join(caches: Sequence[Cache], rows: int) -> None:
    """Move all rows to the first cache, which has `rows`. Only one tensor ever exists twice."""
    places = [{path: place for path, *place in _leaves(cache)} for cache in caches]
    for path, (first, name) in places[0].items():
        if _has_rows(first[name], rows):
            parts = [each[path] for each in places]
            joined = torch.cat([holder[key] for holder, key in parts])
            for holder, key in parts:
                holder[key] = None
            first[name] = joined


def resize(cache: Cache, layout: Layout, width: int) -> None:
    """Pad or cut on the left, to the shapes that `width` tokens would have left."""
    for path, holder, key in _leaves(cache):
        value = holder[key]
        if path in layout.counters:
            holder[key] = torch.full_like(value, width) if isinstance(value, Tensor) else width
        elif (axis := layout.axes.get(path)) and (change := _lack(holder, key, axis, width)):
            holder[key] = F.pad(value, (0, 0) * (value.ndim - axis - 1) + (change, 0))


def has_width(cache: Cache, layout: Layout, width: int) -> bool:
    """Not if the model has dropped tokens by a window that the cache does not name."""
    places = ((*place, layout.axes[path]) for path, *place in _leaves(cache) if path in layout.axes)
    return not any(_lack(holder, key, axis, width) for holder, key, axis in places)


def _lack(holder: Any, key: Any, axis: int, width: int) -> int:
    window = holder.get("sliding_window") if key in ("keys", "values") else None
    return min(width, window - 1 if window else width) - holder[key].shape[axis]
