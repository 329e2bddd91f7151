"""What the learner does with a mixture's choices of experts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from baton.attention import KeyPath
from baton.device.memory import upload
from baton.learner.micro_batch import MicroBatch
from baton.model import Policy
from baton.model.attention import Route
from baton.model.routing import ROUTE_DTYPE, RouteRecord, expert_count
from baton.parallel.mesh import ParallelDims
from baton.records import Metrics


class RoutingReplay:
    """Compares the learner's choice of experts with the sampler's, and replays those if asked.

    It also counts each expert's load, and gives the loss that evens that out.
    """

    def __init__(self, policy: Policy, replays: bool) -> None:
        assert policy.routers is not None
        self._policy, self._shape, self._replays = policy, policy.routers, replays
        self.counts: list[Tensor] = []  # of each pass: tokens known, tokens and choices that differ
        self.balances = False  # whether passes keep their routers' scores, for the loss
        self._is_counting = False
        self._experts = expert_count(policy.whole.model)
        self._last: tuple[RouteRecord, int, list[KeyPath]] | None = None  # pass with a gradient
        self._load: Tensor | None = None  # trained tokens of each expert, [routers x experts]

    def for_pass(self, tokens: int, paths: Sequence[tuple[KeyPath, bytes, int]]) -> Route | None:
        """A pass's routing. Each path has a sequence's stored choices, and its start in them."""
        route = self._compared(tokens, paths) if self._replays or self._is_counting else None
        if not torch.is_grad_enabled():
            return route
        self._last = RouteRecord(route, self.balances), tokens, [nodes for nodes, _, _ in paths]
        return self._last[0]

    def _compared(self, tokens: int, paths: Sequence[tuple[KeyPath, bytes, int]]) -> Route:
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

    def count_load(self, micro: MicroBatch) -> Tensor | None:
        """Count the choices that the last pass, which gave `micro`, made for its trained tokens.

        Returns each token's term of the balancing loss. Over a sequence, their mean is the sum
        over routers and experts of f P: the expert's share of the choices, as a multiple of an
        even one, times its mean probability.
        """
        assert self._last
        (record, tokens, paths), self._last = self._last, None
        policy, (routers, k), experts = self._policy, self._shape, self._experts
        predictors = [
            nodes[-len(example.response_ids) :][np.array(example.response_mask, bool)]
            for nodes, example in zip(paths, micro.examples, strict=True)
        ]
        rows, lengths = np.concatenate(predictors), list(map(len, predictors))
        owners = upload(np.arange(len(lengths)).repeat(lengths), policy.device)
        choices = torch.stack(record.choices, 1)
        (choices,) = policy.read(lambda own, _: (own,), choices, tokens, rows, owners)
        firsts = (owners[:, None] * routers + torch.arange(routers, device=policy.device)) * experts
        places = (firsts[..., None] + choices).flatten()
        counts = places.new_zeros(len(lengths) * routers * experts)
        counts = counts.index_add_(0, places, torch.ones_like(places)).view(len(lengths), -1)
        self._load = counts.sum(0) + (0 if self._load is None else self._load)
        if not self.balances:
            return None
        shares = counts * (experts / k) / upload(lengths, policy.device)[:, None]
        shares = shares.view(-1, routers, experts)

        def term(router: int, own: Tensor, owners: Tensor) -> Tensor:
            return (record.probabilities[router]()[own] * shares[owners, router]).sum(1)

        def terms(*inputs: Tensor) -> tuple[Tensor]:
            # Made again in backward, or several copies of [tokens, routers, experts] would stay.
            each = [checkpoint(term, n, *inputs, use_reentrant=False) for n in range(routers)]
            return (torch.stack(each).sum(0),)

        own = torch.arange(len(record.choices[0]), device=policy.device)
        return policy.read(terms, own, tokens, rows, owners)[0]

    def load_metrics(self, ranks: ParallelDims, most_listed: int) -> Metrics:
        """How trained tokens were spread since the last call. All ranks must call this together."""
        load, self._load = self._load, None
        own = None if load is None else load.cpu().numpy()
        if not (found := [each for each in ranks.gather(own) if each is not None]):
            return {}
        counts = np.sum(found, axis=0).reshape(-1, self._experts)
        shares = counts / counts.sum(1, keepdims=True)
        busiest = shares.max(1) * self._experts
        metrics = {
            "routing/load_max": float(busiest.max()),
            "routing/load_max_mean": float(busiest.mean()),
            "routing/idle_experts": float((counts == 0).mean()),
        }
        listed = np.ndenumerate(shares) if shares.size <= most_listed else ()
        return metrics | {f"expert_load/{at[0]}/{at[1]}": float(share) for at, share in listed}

    def clear(self) -> None:
        self.counts.clear()
        self._last = self._load = None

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
