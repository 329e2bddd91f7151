"""A recurrent kernel proves itself on a small case, as attention's do."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.attention.checks import HOST, compare
from baton.attention.recurrent.chunked import ChunkedSegments, GatheredSteps
from baton.attention.recurrent.interface import (
    Convolution,
    RecurrentPlan,
    RecurrentShape,
    ScanInputs,
)
from baton.device.memory import upload

# A prompt that goes on from a held state; its branches, of which one is longer than any chunk and
# one shorter than a convolution; and a sequence apart.
_SEGMENTS = np.array([(0, 7, 2, 3), (7, 77, 3, 1), (77, 79, 3, 4), (79, 84, 0, 1)])
_SLOTS = [4, 2]


def check_segments(
    plan: Any, layer: tuple[RecurrentShape, torch.dtype], device: torch.device
) -> None:
    """Compare outputs, the states that stay, and all gradients."""
    plans = plan(_SEGMENTS, device), ChunkedSegments(_SEGMENTS, HOST)
    _check(plans, *layer, device, int(_SEGMENTS[-1, 1]), has_gradient=True)


def check_steps(plan: Any, layer: tuple[RecurrentShape, torch.dtype], device: torch.device) -> None:
    plans = plan(upload(_SLOTS, device)), GatheredSteps(upload(_SLOTS, HOST))
    _check(plans, *layer, device, len(_SLOTS), has_gradient=False)


def _check(
    plans: tuple[RecurrentPlan, RecurrentPlan],
    shape: RecurrentShape,
    dtype: torch.dtype,
    device: torch.device,
    tokens: int,
    has_gradient: bool,
) -> None:
    generator = torch.Generator().manual_seed(0)

    def draw(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=HOST)

    def check(run: Callable[..., Tensor], pool: Tensor, *inputs: Tensor) -> None:
        results = []
        for plan, place in zip(plans, (device, HOST), strict=True):
            given = [each.to(place, copy=True) for each in (pool, *inputs)]
            given = [each.float() if plan is plans[1] else each for each in given]
            # The first call may come from within any pass.
            with torch.set_grad_enabled(has_gradient):
                states = given[0].requires_grad_(has_gradient).clone()
                leaves = [each.requires_grad_(has_gradient) for each in given[1:]]
                outputs = [run(plan, states, *leaves), states[2:]]
                if has_gradient:
                    d_pool, *grads = torch.autograd.grad(outputs, given, [o.cos() for o in outputs])
                    outputs += [d_pool[2:3], *grads]
            results.append([each.detach().reshape(1, -1) for each in outputs])
        compare(*results, dtype=dtype)

    def convolve(plan: RecurrentPlan, pool: Tensor, inputs: Tensor, *weights: Tensor) -> Tensor:
        return plan.convolve(pool, inputs, Convolution(weights[0], weights[1], bool(shape.heads)))

    channels, taps, heads, key_heads, keys, values, is_delta = shape
    with torch.inference_mode(False):
        inputs = [
            draw(*size).to(dtype) for size in ((tokens, channels), (channels, taps), (channels,))
        ]
        check(convolve, draw(5, taps - 1, channels), *inputs)
        if heads:
            query, key = (draw(2, tokens, key_heads, keys) * keys**-0.5).to(dtype)
            inputs = [
                query,
                key,
                draw(tokens, heads, values).to(dtype),
                -draw(tokens, heads).square() / 8,
            ]
            inputs += [draw(tokens, heads).sigmoid().to(dtype)] * is_delta
            check(_scan, draw(5, heads, keys, values), *inputs)


def _scan(plan: RecurrentPlan, pool: Tensor, *inputs: Tensor) -> Tensor:
    return plan.scan(pool, ScanInputs(*inputs))
