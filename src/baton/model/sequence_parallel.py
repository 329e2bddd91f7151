"""Ulysses: a rank has every n-th token, but in attention all tokens for its share of the heads.

Positions are explicit, so tokens can be dealt out like cards, which evens out the trained ones.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.device.upload import upload
from baton.model import exchanges
from baton.model.exchanges import Group

Read = Callable[[Tensor, Tensor], tuple[Tensor, ...]]  # from states and their targets


@dataclass(frozen=True, slots=True)
class Dealt:
    """One pass's tokens."""

    group: Group
    tokens: int

    def own(self, rows: Tensor, padding: int = 0) -> Tensor:
        """This rank's rows, as many as every other's."""
        return self._padded(rows, padding)[self.group.rank() :: self.group.size()]

    def attend(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Inputs and output are [this rank's tokens, heads, size]."""
        ranks = self.group.size()
        if (repeats := ranks // math.gcd(key.shape[1], ranks)) > 1:
            key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))
        output = attend(*map(self._by_heads, (query, key, value)))
        output = self._padded(output, 0).unflatten(0, (-1, ranks)).transpose(0, 1)
        return exchanges.swapped(output, self.group).transpose(0, 1).flatten(1, 2)

    def read(
        self, read: Read, states: Tensor, rows: np.ndarray, targets: Tensor
    ) -> tuple[Tensor, ...]:
        """Each rank reads those of `rows` that it has, and all get every result."""
        ranks, device = self.group.size(), states.device
        places = [np.flatnonzero(rows % ranks == rank) for rank in range(ranks)]
        most = max(map(len, places))
        # Padded with the first row, so that even a rank without any runs the head and its backward.
        own = np.pad(places[self.group.rank()], (0, most - len(places[self.group.rank()])))
        order = np.empty(len(rows), np.int64)
        for rank, theirs in enumerate(places):
            order[theirs] = rank * most + np.arange(len(theirs))
        picked = states.index_select(0, upload(rows[own] // ranks, device))
        results = read(picked, targets[upload(own, device)])
        back = upload(order, device)
        return tuple(exchanges.stacked(part, self.group).flatten()[back] for part in results)

    def _by_heads(self, states: Tensor) -> Tensor:
        parts = states.unflatten(1, (self.group.size(), -1)).transpose(0, 1)
        return exchanges.swapped(parts, self.group).transpose(0, 1).flatten(0, 1)[: self.tokens]

    def _padded(self, rows: Tensor, value: int) -> Tensor:
        missing = -self.tokens % self.group.size()
        return (
            torch.cat([rows, rows.new_full((missing, *rows.shape[1:]), value)]) if missing else rows
        )
