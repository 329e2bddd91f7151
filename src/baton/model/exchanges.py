"""Collectives that autograd can pass through.

Where ranks hold the same tensor, each also gets its whole gradient, since all take the same loss.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = Any
Step = Callable[[Tensor], Tensor]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, forward: Step, backward: Step) -> Tensor:
        ctx.step = backward
        return forward(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.step(grad), None, None


def shared(values: Tensor, group: Group) -> Tensor:
    """Each rank is about to do its own part of the work on the same `values`."""
    return _Exchange.apply(values, _same, partial(_sum, group))


def summed(terms: Tensor, group: Group) -> Tensor:
    return _Exchange.apply(terms, partial(_sum, group), _same)


def stacked(part: Tensor, group: Group) -> Tensor:
    """All ranks' parts, which have one shape, along a new first axis."""
    return _Exchange.apply(part, partial(_stack, group), lambda grad: grad[group.rank()])


def own_part(parts: Tensor, group: Group) -> Tensor:
    """The reverse of `stacked`."""
    return _Exchange.apply(parts, lambda all: all[group.rank()].clone(), partial(_stack, group))


def swapped(
    rows: Tensor, group: Group, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """Send each rank its run of `rows`, of equal length unless `sent` says otherwise."""
    there, back = partial(_swap, group, sent, received), partial(_swap, group, received, sent)
    return _Exchange.apply(rows, there, back)


def _same(values: Tensor) -> Tensor:
    return values.view_as(values)


def _sum(group: Group, terms: Tensor) -> Tensor:
    total = terms.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _stack(group: Group, part: Tensor) -> Tensor:
    parts = part.new_empty(group.size(), *part.shape)
    dist.all_gather(list(parts.unbind()), part.contiguous(), group)
    return parts


def _swap(group: Group, sent: list[int] | None, received: list[int] | None, rows: Tensor) -> Tensor:
    result = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
    return result
