"""Mamba-1's scan, in which each number of a state decays at a rate of its own."""

import ctypes
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from baton.device.kernels import call_compiled, compiled

_SPAN = 32  # tokens between the states that backward keeps


def library() -> ctypes.CDLL | None:
    return compiled(Path(__file__).with_name("selective.c"))


def selective_scan(*parts: Tensor, is_compiled: bool) -> tuple[Tensor, Tensor]:
    """The outputs and the last states, from steps, values, writes, reads, rates and first states.

    All are in float32: two [rows, tokens, channels], two [rows, tokens, size], [size, channels]
    and [rows, size, channels]. A token does this:

        S = exp(step rates) S + write (x) value;  output = read S
    """
    if is_compiled:
        return _Scan.apply(*(part.contiguous() for part in parts))
    *given, rates, state = parts
    outputs = []
    for span in zip(*(each.split(_SPAN, 1) for each in given), strict=True):
        output, state = checkpoint(_by_token, *span, rates, state, use_reentrant=False)
        outputs.append(output)
    return torch.cat(outputs, 1), state


def _by_token(*parts: Tensor) -> tuple[Tensor, Tensor]:
    """Indexing by token, as transformers does, would take quadratic time in backward."""
    *given, rates, state = parts
    outputs = []
    for step, value, write, read in zip(*(each.split(1, 1) for each in given), strict=True):
        state = torch.baddbmm((step * rates).exp() * state, write.mT, value)
        outputs.append(read @ state)
    return torch.cat(outputs, 1), state


def _words(*tensors: Tensor) -> np.ndarray:
    """C's `Scan`."""
    sizes = *tensors[0].shape, tensors[2].shape[2]
    return np.array([*(each.data_ptr() for each in tensors), *sizes], np.int64)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> tuple[Tensor, Tensor]:
        results = torch.empty_like(parts[0]), torch.empty_like(parts[5])
        call_compiled(library(), "scan", _words(*parts, *results), 0)
        ctx.save_for_backward(*parts)
        return results

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor, ...]:
        parts, known = ctx.saved_tensors, [each.contiguous() for each in given]
        # The rates have a gradient for each row, as the states do.
        grads = [torch.empty_like(each) for each in (*parts[:4], parts[5], parts[5])]
        call_compiled(library(), "scan", _words(*parts, *known), _words(*grads, *known))
        return *grads[:4], grads[4].sum(0), grads[5]
