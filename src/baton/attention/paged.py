"""Decoding on a CPU through `paged.c`, which reads the KV cache in place."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from baton.attention.interface import NO_WINDOW, DecodePlan, DecodeRows, LayerShape, Scoring
from baton.device.kernels import call_compiled, compiled, float_word


@cache
def library() -> ctypes.CDLL | None:
    return compiled(Path(__file__).with_name("paged.c"))


def cache_words(
    keys: Tensor, values: Tensor, heads: int, scoring: Scoring, sinks: Tensor | None = None
) -> list[int]:
    """C's `Cache`, for so many query heads. It points to `sinks`, which are in float32."""
    _, key_heads, size = keys.shape
    sizes = keys.itemsize, key_heads, heads // key_heads, size, scoring.window or NO_WINDOW
    numbers = map(float_word, (scoring.scale, scoring.softcap or 0))
    return [
        keys.data_ptr(),
        values.data_ptr(),
        *sizes,
        *numbers,
        0 if sinks is None else sinks.data_ptr(),
    ]


class CompiledDecode(DecodePlan):
    """Siblings are neighbours, and so find their prompt's keys in the processor's cache."""

    def __init__(self, rows: DecodeRows, size: int, layers: Sequence[LayerShape]) -> None:
        self.arrays = [np.column_stack([rows.table_rows, rows.positions]).astype(np.int64)]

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
        states = query.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        cache = np.array(cache_words(keys, values, query.shape[1], scoring, sinks), np.int64)
        arguments = cache, table, table.stride(0), arrays[0], len(states), states
        call_compiled(library(), "decode", *arguments)
        return states.to(query.dtype)
