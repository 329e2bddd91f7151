"""What the learner does with a mixture's choices of experts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from baton.attention import KeyPath
from baton.device.memory import upload
from baton.model import Policy
from baton.model.attention import Route
from baton.model.routing import ROUTE_DTYPE
from baton.parallel.mesh import ParallelDims
from baton.records import Metrics


class RoutingReplay:
    """Compares the learner's choice of experts with the sampler's, and replays those if asked."""

    def __init__(self, policy: Policy, replays: bool) -> None:
        assert policy.routers is not None
        self._policy, self._shape, self._replays = policy, policy.routers, replays
        self.counts: list[Tensor] = []  # of each pass: tokens known, tokens and choices that differ
        self._is_counting = False

    def for_pass(self, tokens: int, paths: Sequence[tuple[KeyPath, bytes, int]]) -> Route | None:
        """A pass's routing. Each path has a sequence's stored choices, and its start in them."""
        if not (self._replays or self._is_counting):
            return None
        sampled = torch.full((tokens, *self._shape), -1, dtype=ROUTE_DTYPE, device="cpu")
        for nodes, stored, start in paths:
            if stored:
                rows = torch.frombuffer(bytearray(stored), dtype=ROUTE_DTYPE).view(-1, *self._shape)
                sampled[torch.from_numpy(nodes)] = rows[start : start + len(nodes)]
        sampled = self._policy.own_rows(upload(sampled, self._policy.device), -1)
        differs: list[Tensor] = []

        def route(number: int, own: Tensor) -> Tensor:
            theirs = sampled[:, number].long()
            is_known = theirs[:, 0] >= 0
            if self._is_counting and len(differs) == number:  # not when it is recomputed
                differs.append(is_known & (own.sort().values != theirs.sort().values).any(1))
                if len(differs) == self._shape[0]:
                    by_layer = torch.stack(differs)
                    sums = is_known.sum(), by_layer.any(0).sum(), by_layer.sum()
                    self.counts.append(torch.stack(sums))
            return torch.where(is_known[:, None], theirs, own) if self._replays else own

        return route

    @contextmanager
    def counting(self) -> Iterator[None]:
        self._is_counting = True
        try:
            yield
        finally:
            self._is_counting = False

    def metrics(self, ranks: ParallelDims) -> Metrics:
        """The shares that differed since the last call. All ranks must call this together."""
        counts, self.counts = self.counts, []
        own = torch.stack(counts).sum(0).tolist() if counts else [0, 0, 0]
        known, tokens, choices = map(sum, zip(*ranks.gather_all(own), strict=True))
        if not known:
            return {}
        return {
            "routing/tokens_differ": tokens / known,
            "routing/choices_differ": choices / known / self._shape[0],
        }
