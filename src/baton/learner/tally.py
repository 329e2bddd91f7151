"""Per-token numbers, added up over micro-batches and ranks."""

from collections import defaultdict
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
        self._values: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, values: Tensor) -> None:
        self._values[name].append(values.detach().float())

    def totals(self) -> dict[str, Total]:
        """The same on every rank. All ranks must call this together."""
        joined = {name: torch.cat(parts) for name, parts in self._values.items()}
        own = {name: (v.sum().item(), len(v), v.max().item()) for name, v in joined.items()}
        by_name = defaultdict(list)
        for totals in self._ranks.gather(own):
            for name, total in totals.items():
                by_name[name].append(total)
        return {
            name: Total(sum(sums), sum(counts), max(largest))
            for name, parts in by_name.items()
            for sums, counts, largest in [zip(*parts, strict=True)]
        }
