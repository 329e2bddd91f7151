"""The host's side of the Triton kernels: which program does what, and with which block sizes."""

from collections.abc import Sequence
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from triton.runtime import JITFunction

from baton.attention import triton_kernels as kernels
from baton.attention.interface import (
    NO_WINDOW,
    DecodePlan,
    DecodeRows,
    LayerShape,
    Run,
    Scoring,
    TreePlan,
    power_of_two,
)
from baton.device.memory import upload

_SPLITS = 512  # of a decoding pass's keys, so that a few long contexts still fill the device
_LEAST_SPLIT = 128  # keys
_MOST_GROUP = 16  # heads on a single key head that go together. A latent has up to 128, all wide.
_SHARED_QUERIES = 64  # rows times the heads of a group, which read a shared prefix together


def launch(kernel: Any, grid: tuple[int, int], *arguments: Any, **constants: Any) -> None:
    """On a CPU, Triton's interpreter runs it: exact in float32, and far too slow for real work."""
    if not arguments[0].is_cpu:
        kernel[grid](*arguments, **constants)
        return
    # TRITON_INTERPRET would do this too, but only if set before anything has imported Triton.
    with patch.object(JITFunction, "__call__", lambda f, *a, **k: _interpreted(f.fn)(*a, **k)):
        _interpreted(kernel.fn)[grid](*arguments, **constants)


@cache
def _interpreted(function: Any) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _settings(query: Tensor, key: Tensor, scoring: Scoring) -> dict[str, Any]:
    return {
        "key_heads": key.shape[1],
        "scale": float(scoring.scale),
        "window": scoring.window or NO_WINDOW,
        "GROUP": query.shape[1] // key.shape[1],
        "CAP": float(scoring.softcap or 0),
        "SIZE": query.shape[2],
        "WIDTH": _width(query),
        "num_stages": 2 if _width(query) <= 256 else 1,
    }


def _width(query: Tensor) -> int:
    return max(power_of_two(query.shape[2]), 16)


def _block(query: Tensor, kib: int, most: int) -> int:
    """How many states take this much shared memory. The sums stay within any GPU's 99 KiB."""
    return min(max(kib * 1024 // (_width(query) * query.itemsize), 16), most)


def _steps(starts: np.ndarray, ends: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut ranges into steps. For each step, its range and its number within that range."""
    counts = -((starts - ends) // step)
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


class TritonTree(TreePlan):
    """Reads keys through each run's path, so that nothing is copied and no mask exists."""

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        lengths, counts = np.array([(len(path), count) for path, count in runs if count]).T
        paths = np.concatenate([path for path, count in runs if count])
        self._device, self._paths = device, upload(paths, device, torch.int32)
        self._runs = np.stack(
            [lengths.cumsum() - lengths, lengths, lengths - counts, counts.cumsum() - counts], 1
        )
        self._planned: dict[tuple[int, int], Tensor] = {}

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> tuple[Tensor, ...]:
        output, lse = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        sizes = {"M": _block(query, 32, 128), "N": _block(query, 16, 64), "num_warps": 8}
        items = self._items(sizes["M"])
        tensors = query, key, value, output, lse, self._paths, items
        grid = len(items), query.shape[1]
        launch(kernels.tree_forward, grid, *tensors, **_settings(query, key, scoring), **sizes)
        return output, lse

    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, _, lse = saved
        d_query, deltas = torch.empty_like(query), torch.empty_like(lse)
        d_key, d_value = (torch.zeros_like(key, dtype=torch.float32) for _ in range(2))
        held, passing = _block(query, 16, 64), _block(query, 8, 64)
        settings = _settings(query, key, scoring) | {"num_warps": 4 if _width(query) < 256 else 8}
        items = self._items(held)
        tensors = *saved, grad, deltas, d_query, self._paths, items
        grid = len(items), query.shape[1]
        launch(kernels.tree_query_gradient, grid, *tensors, **settings, M=held, N=passing)
        items = self._items(held, scoring.window or NO_WINDOW)
        tensors = query, key, value, lse, grad, deltas, d_key, d_value, self._paths, items
        grid = len(items), key.shape[1]
        launch(kernels.tree_key_gradient, grid, *tensors, **settings, M=passing, N=held)
        return d_query, d_key, d_value

    def _items(self, step: int, window: int = 1) -> Tensor:
        """Blocks of the positions that each run sees: with a window of 1, its own."""
        if (step, window) not in self._planned:
            starts = np.maximum(self._runs[:, 2] - window + 1, 0)
            owners, numbers = _steps(starts, self._runs[:, 1], step)
            items = np.column_stack([self._runs[owners], starts[owners] + numbers * step])
            # The longest programs start first: late queries, and early keys.
            items = items[np.argsort(items[:, 4] * (-1 if window == 1 else 1), kind="stable")]
            self._planned[step, window] = upload(items, self._device, torch.int32)
        return self._planned[step, window]


class TritonDecode(DecodePlan):
    """Cuts all contexts into parts of one length, attends to each in place, and merges them.

    Siblings attend to their shared prefix together, so it is read once.
    """

    is_static = True

    def __init__(self, rows: DecodeRows, size: int, layers: Sequence[LayerShape]) -> None:
        group = max(map(_group, layers), default=1)
        widest = max((power_of_two(each.size) * each.dtype.itemsize for each in layers), default=1)
        together_most = min(_SHARED_QUERIES, 2**15 // widest)  # within shared memory
        self._queries = [max(power_of_two(group), least, 16) for least in (together_most, 16)]
        index, lengths = np.arange(len(rows.positions)), rows.positions + 1
        leaders = np.maximum.accumulate(index * (np.diff(rows.groups, prepend=-1) != 0))
        firsts = np.flatnonzero((index - leaders) % (self._queries[0] // group) == 0)
        counts = np.diff(firsts, append=len(index))
        shared = rows.shared * (np.repeat(counts, counts) > 1)
        step = _LEAST_SPLIT * -(-int(lengths.sum()) // (_SPLITS * _LEAST_SPLIT))
        before = -(-shared // step)
        parts = before - (shared - lengths) // step
        described = np.zeros((size, 4), np.int32)
        described[index] = np.column_stack(
            [rows.table_rows, rows.positions, parts.cumsum() - parts, parts.cumsum()]
        )
        zeros = np.zeros_like(firsts)
        together = firsts, counts, zeros, shared[firsts], zeros
        alone = index, np.ones_like(index), shared, lengths, before
        self.arrays = [
            described,
            _decode_items(np.column_stack(together), step, (_SPLITS + size + 1) // 2),
            _decode_items(np.column_stack(alone), step, _SPLITS + size),
        ]

    def __call__(
        self,
        table: Tensor,
        arrays: Sequence[Tensor],
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scoring: Scoring,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if keys.shape[1] == 1 and query.shape[1] > _MOST_GROUP and sinks is None:
            pieces = query.split(_MOST_GROUP, 1)
            return torch.cat([self(table, arrays, own, keys, values, scoring) for own in pieces], 1)
        rows, *work = arrays
        query, (count, heads, size) = query.contiguous(), query.shape
        parts = query.new_empty(_SPLITS + 2 * count, heads, size, dtype=torch.float32)
        lse, output = parts.new_empty(parts.shape[:2]), torch.empty_like(query)
        settings = _settings(query, keys, scoring) | {"N": _block(query, 16, 64), "num_warps": 4}
        for items, queries in zip(work, self._queries, strict=True):
            tensors = query, keys, values, parts, lse, table, table.stride(0), rows, items
            # The interpreter takes its time even over a program that has nothing to do.
            grid = int(items[:, 1].count_nonzero()) if query.is_cpu else len(items), keys.shape[1]
            launch(kernels.decode_part, grid, *tensors, **settings, M=queries)
        sizes = {"SIZE": size, "WIDTH": _width(query), "N": 8, "num_warps": 1}
        merged = parts, lse, output, rows, lse if sinks is None else sinks
        launch(kernels.decode_merge, (count, heads), *merged, HAS_SINKS=sinks is not None, **sizes)
        return output


def _group(layer: LayerShape) -> int:
    is_cut = layer.key_heads == 1 and not layer.has_sinks
    return min(layer.heads, _MOST_GROUP) if is_cut else layer.heads // layer.key_heads


def _decode_items(ranges: np.ndarray, step: int, size: int) -> np.ndarray:
    """Cut items into those of at most `step` keys, and pad them to `size` with empty ones."""
    owners, numbers = _steps(ranges[:, 2], ranges[:, 3], step)
    items = np.zeros((size, 5), np.int32)
    own = ranges.astype(np.int32).take(owners, 0, items[: len(owners)], "clip")
    own[:, 2] += numbers * step
    own[:, 3] = np.minimum(own[:, 3], own[:, 2] + step)
    own[:, 4] += numbers
    return items
