"""What a back end is given, and what it implements.

Queries, keys, values and outputs are [tokens, heads, size]. Keys and values may have fewer heads,
each of which then serves a group of neighbouring query heads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

NO_WINDOW = 2**30
KeyPath = np.ndarray  # where each token of one sequence lies among the keys, from its first on


class Run(NamedTuple):
    """Queries that are the last tokens of one sequence. A pass's runs cover its tokens in order."""

    path: KeyPath
    queries: int


class Scoring(NamedTuple):
    """How a layer scores keys. A query sees `window` of them, its own included."""

    scale: float
    window: int | None = None
    softcap: float | None = None


class LayerShape(NamedTuple):
    """All that decides which kernel a layer runs."""

    heads: int
    key_heads: int
    size: int
    dtype: torch.dtype
    scoring: Scoring
    has_sinks: bool = False


# From queries, keys, values and sinks. A head's sink is the score of one more key, whose value is 0.
Attend = Callable[[Tensor, Tensor, Tensor, Scoring, Tensor | None], Tensor]


class TreePlan(ABC):
    """Attention of runs over a prefix tree, for training and for filling in prompts."""

    @abstractmethod
    def __init__(self, runs: Sequence[Run], device: torch.device) -> None: ...

    @staticmethod
    def suits(runs: Sequence[Run]) -> bool:
        """Whether it is efficient for these. Otherwise the next back end takes the pass."""
        return True

    @abstractmethod
    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> tuple[Tensor, ...]:
        """The output, its log-sum-exp, and what else `backward` needs."""

    def by_token(self, lse: Tensor) -> Tensor:
        """A view of the log-sum-exp as [tokens, heads]."""
        return lse.flatten(1)

    @abstractmethod
    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs' gradients, from those inputs and the results of `forward`.

        What several runs add to one key is summed in float32.
        """

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring,
        sinks: Tensor | None = None,
    ) -> Tensor:
        inputs = (states.contiguous() for states in (query, key, value))
        return _Attention.apply(self, scoring, sinks, *inputs)


class _Attention(torch.autograd.Function):
    """Once a sink is in the output and the log-sum-exp, any kernel's backward is right as it is."""

    @staticmethod
    def forward(
        ctx: Any, plan: TreePlan, scoring: Scoring, sinks: Tensor | None, *inputs: Tensor
    ) -> Tensor:
        results, shares = plan.forward(inputs[0], inputs[1], inputs[2], scoring), None
        if sinks is not None:
            lse = plan.by_token(results[1])
            results[0].mul_((lse - sinks).sigmoid_()[..., None])
            shares = (sinks - lse).sigmoid_()
            lse.copy_(lse.logaddexp(sinks))
        ctx.save_for_backward(shares, *inputs, *results)
        ctx.plan, ctx.scoring = plan, scoring
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (shares, *saved), d_sinks = ctx.saved_tensors, None
        grads = ctx.plan.backward(grad.contiguous(), saved, ctx.scoring)
        if shares is not None:
            d_sinks = -(shares * (grad.float() * saved[3]).sum(-1)).sum(0)
        return None, None, d_sinks, *(each.to(grad.dtype) for each in grads)


class DecodeRows(NamedTuple):
    """One query for each of some sequences, whose keys' slots are rows of a block table."""

    table_rows: np.ndarray
    positions: np.ndarray
    groups: np.ndarray  # neighbours with the same number have the same first `shared` slots
    shared: np.ndarray


class DecodePlan(ABC):
    """Attention of `DecodeRows` over a KV cache. Planning does not look at any context."""

    # Whether `arrays` alone tell two passes of one size apart, so that a CUDA graph can serve both.
    is_static = False
    arrays: Sequence[np.ndarray]  # for the device

    @abstractmethod
    def __init__(self, rows: DecodeRows, size: int, layers: Sequence[LayerShape]) -> None:
        """`size` counts the pass's queries. Only a static plan has more of them than rows."""

    @abstractmethod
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
        """`table` is int32, [its rows, positions]. `keys` and `values` are by slot."""


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
