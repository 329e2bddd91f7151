"""Recurrent layers on a CPU through `compiled.c`, which needs no chunks and copies no state."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.attention.recurrent.interface import Convolution, ScanInputs, SegmentPlan, StepPlan
from baton.device.kernels import call_compiled, compiled

Parts = Sequence[Tensor | None]


@cache
def library() -> ctypes.CDLL | None:
    return compiled(Path(__file__).with_name("compiled.c"))


class CompiledSegments(SegmentPlan):
    def __init__(self, segments: np.ndarray, device: torch.device) -> None:
        self._segments, self._together = np.ascontiguousarray(segments, np.int64), len(segments)

    def convolve(self, pool: Tensor, inputs: Tensor, layer: Convolution) -> Tensor:
        parts = map(_float_rows, (inputs, layer.weight.contiguous(), layer.bias))
        return _Convolve.apply(self._segments, layer.has_silu, pool, *parts)[0].to(inputs.dtype)

    def scan(self, pool: Tensor, inputs: ScanInputs) -> Tensor:
        parts = map(_float_rows, inputs)
        return _Scan.apply(self._segments, self._together, pool, *parts)[0].to(inputs.value.dtype)


class CompiledSteps(StepPlan, CompiledSegments):
    def __init__(self, slots: Tensor) -> None:
        rows, own = np.arange(len(slots)), slots.numpy()
        self._segments, self._together = np.column_stack([rows, rows + 1, own, own]), 1


def _float_rows(rows: Tensor | None) -> Tensor | None:
    """In float32, with each row in one piece. They may be parts of wider rows."""
    if rows is None:
        return None
    rows = rows.float()
    return rows if rows.ndim > 1 and rows[0].is_contiguous() else rows.contiguous()


def _row_words(parts: Parts) -> list[int]:
    return [
        n for part in parts for n in ((0, 0) if part is None else (part.data_ptr(), part.stride(0)))
    ]


def _zeros(parts: Parts) -> list[Any]:
    return [None if part is None else part.new_zeros(part.shape) for part in parts]


def _pool_gradient(grad: Tensor) -> Tensor:
    return grad.clone(memory_format=torch.contiguous_format)


def _convolution(has_silu: bool, pool: Tensor, inputs: Tensor, *weights: Any) -> np.ndarray:
    """C's `Convolution`."""
    addresses = [0 if each is None else each.data_ptr() for each in (*weights, pool)]
    return np.array([*_row_words([inputs]), *addresses, *weights[0].shape, has_silu], np.int64)


def _scan(pool: Tensor, parts: Sequence[Any]) -> np.ndarray:
    """C's `Scan`."""
    _, heads, keys, values = pool.shape
    sizes = heads, heads // parts[1].shape[1], keys, values
    return np.array([*_row_words(parts), pool.data_ptr(), *sizes], np.int64)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, segments: np.ndarray, has_silu: bool, pool: Tensor, *parts: Any
    ) -> tuple[Tensor, Tensor]:
        output, layer = parts[0].new_empty(parts[0].shape), _convolution(has_silu, pool, *parts)
        call_compiled(library(), "convolve", layer, 0, segments, len(segments), output)
        ctx.segments, ctx.has_silu = segments, has_silu
        ctx.mark_dirty(pool)
        ctx.save_for_backward(pool, *parts)
        return output, pool

    @staticmethod
    def backward(ctx: Any, grad: Tensor, d_pool: Tensor) -> tuple[Tensor | None, ...]:
        saved, segments = ctx.saved_tensors, ctx.segments
        grads = _pool_gradient(d_pool), *_zeros(saved[1:])
        layers = (_convolution(ctx.has_silu, *each) for each in (saved, grads))
        call_compiled(library(), "convolve", *layers, segments, len(segments), grad.contiguous())
        return None, None, *grads


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, segments: np.ndarray, together: int, pool: Tensor, *parts: Any
    ) -> tuple[Tensor, Tensor]:
        output = parts[2].new_empty(parts[2].shape)
        arguments = _scan(pool, parts), segments, len(segments), together, output
        call_compiled(library(), "scan", *arguments)
        ctx.segments = segments
        ctx.mark_dirty(pool)
        ctx.save_for_backward(pool, *parts)
        return output, pool

    @staticmethod
    def backward(ctx: Any, grad: Tensor, d_pool: Tensor) -> tuple[Tensor | None, ...]:
        (pool, *parts), segments, d_pool = ctx.saved_tensors, ctx.segments, _pool_gradient(d_pool)
        by_head = grad.new_zeros(2, len(grad), *pool.shape[1:3])
        grads = [*by_head, *_zeros(parts[2:])]
        scans = _scan(pool, parts), _scan(d_pool, grads)
        call_compiled(
            library(), "scan_gradient", *scans, segments, len(segments), grad.contiguous()
        )
        d_query, d_key = by_head.unflatten(2, (parts[1].shape[1], -1)).sum(3)
        return None, None, d_pool, d_query, d_key, *grads[2:]
