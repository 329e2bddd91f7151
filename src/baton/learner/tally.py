"""Per-token numbers, added up over micro-batches in any order, and over ranks."""

from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from baton.model.ranks import Ranks


class Total(NamedTuple):
    sum: float = 0.0
    tokens: int = 0
    max: float = 0.0

    @property
    def mean(self) -> float:
        return self.sum / max(self.tokens, 1)


class Tally:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._parts: dict[str, list[Tensor]] = defaultdict(list)  # each a sum and a maximum
        self._tokens = Counter[str]()

    def add(self, name: str, values: Tensor) -> None:
        """It does not wait for the device."""
        if values.numel():  # a user's loss may log a selection of tokens
            values = values.detach().float()
            self._parts[name].append(torch.stack([values.sum(), values.max()]))
            self._tokens[name] += values.numel()

    def totals(self) -> dict[str, Total]:
        """The same on every rank. All ranks must call this together."""
        own = {}
        for name, found in self._parts.items():
            summed, most = torch.stack(found).cpu().double().T
            own[name] = summed.sort().values.sum().item(), self._tokens[name], most.max().item()
        by_name = defaultdict(list)
        for totals in self._ranks.gather(own):
            for name, total in totals.items():
                by_name[name].append(total)
        return {
            name: Total(sum(sums), sum(counts), max(largest))
            for name, parts in by_name.items()
            for sums, counts, largest in [zip(*parts, strict=True)]
        }
