"""What the learner does with a mixture's choices of experts."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from baton.attention import KeyPath
from baton.device.memory import upload
from baton.learner.micro_batch import MicroBatch
from baton.model import Policy
from baton.model.attention import Route
from baton.model.routing import ROUTE_DTYPE, RouteRecord, expert_biases, expert_count
from baton.parallel.mesh import ParallelDims
from baton.records import Example, Metrics, TokenIds

Paths = Sequence[tuple[KeyPath, bytes, int]]  # each with a sequence's routes, and its start in them


class _WithOwnChoices(bytes):
    """The sampler's routes, with room for the choices of the learner's first pass over each token.

    Both parts are [tokens, routers, k], and -1 until that pass. Siblings share `prompt`.
    """

    prompt: Tensor
    response: Tensor

    def parts(self, nodes: KeyPath, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the record for a path, each with its tokens' places in the pass."""
        places, shared = torch.from_numpy(nodes), max(len(self.prompt) - start, 0)
        yield self.prompt[start:], places[:shared]
        if len(nodes) > shared:
            yield self.response, places[shared:]


class RoutingReplay:
    """Compares the learner's choice of experts with the sampler's, and replays those if asked.

    It can replay the learner's own first choices instead. It also counts each expert's load, and
    gives the routers' losses.
    """

    def __init__(self, policy: Policy, replays: bool) -> None:
        assert policy.routers is not None
        self._policy, self._shape, self._replays = policy, policy.routers, replays
        self.counts: list[Tensor] = []  # of each pass: tokens known, tokens and choices that differ
        self.losses: Collection[str] = ()  # the routers' that are wanted, by their metrics' names
        self._is_counting = False
        self._experts = expert_count(policy.whole.model)
        self._last: tuple[RouteRecord, int, list[KeyPath]] | None = None  # pass with a gradient
        self._load: Tensor | None = None  # trained tokens of each expert, [routers x experts]
        self._earlier_load: np.ndarray | int = 0  # of all ranks, when the biases last moved

    def with_own_choices(self, batches: Sequence[Sequence[Example]]) -> list[list[Example]]:
        """The same examples, whose later passes will take the experts that their first chose."""
        prompts: dict[TokenIds, Tensor] = {}

        def unknown(tokens: int) -> Tensor:
            return torch.full((tokens, *self._shape), -1, dtype=ROUTE_DTYPE, device="cpu")

        def with_room(example: Example) -> Example:
            # A prompt's last token goes with the response, whose last passes through no router.
            if (prompt := example.prompt_ids[:-1]) not in prompts:
                prompts[prompt] = unknown(len(prompt))
            routes = _WithOwnChoices(example.routes)
            routes.prompt, routes.response = prompts[prompt], unknown(len(example.response_ids))
            return example._replace(routes=routes)

        return [list(map(with_room, batch)) for batch in batches]

    def for_pass(self, tokens: int, paths: Paths) -> Route | None:
        """A pass's routing."""
        route = self._compared(tokens, paths) if self._replays or self._is_counting else None
        if any(isinstance(routes, _WithOwnChoices) for _, routes, _ in paths):
            route = self._as_at_first(tokens, paths, route)
        if not torch.is_grad_enabled():
            return route
        self._last = RouteRecord(route, bool(self.losses)), tokens, [nodes for nodes, _, _ in paths]
        return self._last[0]

    def _as_at_first(self, tokens: int, paths: Paths, compare: Route | None) -> Route:
        """Replays the learner's choices where they are on record, and records the others."""
        policy, blank = self._policy, []
        first = torch.full((tokens, *self._shape), -1, dtype=ROUTE_DTYPE, device="cpu")
        for nodes, routes, start in paths:
            assert isinstance(routes, _WithOwnChoices)
            for record, places in routes.parts(nodes, start):
                if len(record) and record[0, 0, 0] < 0:
                    blank.append((record, places))
                else:
                    first[places] = record
        first = policy.own_rows(upload(first, policy.device), -1)
        used: list[Tensor] = []

        def route(number: int, own: Tensor) -> Tensor:
            if compare:
                compare(number, own)
            earlier = first[:, number].long()
            choices = torch.where(earlier[:, :1] >= 0, earlier, own)
            if blank and len(used) == number:  # not when it is recomputed
                used.append(choices)
                if len(used) == self._shape[0]:
                    rows, here = np.arange(tokens), torch.stack(used, 1)
                    spare = upload(rows, policy.device)
                    (every,) = policy.read(lambda own, _: (own,), here, tokens, rows, spare)
                    every = every.to("cpu", ROUTE_DTYPE)
                    for record, places in blank:
                        record.copy_(every[places])
            return choices

        return route

    def _compared(self, tokens: int, paths: Paths) -> Route:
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

    def count_load(self, micro: MicroBatch) -> dict[str, Tensor]:
        """Count the choices that the last pass, which gave `micro`, made for its trained tokens.

        Returns each token's term of each of `losses`, summed over the routers. The z-loss is the
        square of the logits' log-sum-exp. Over a sequence, the mean of the balancing loss is the
        sum over experts of f P: the expert's share of the choices, as a multiple of an even one,
        times its mean probability.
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
        if not self.losses:
            return {}
        shares = counts * (experts / k) / upload(lengths, policy.device)[:, None]
        shares = shares.view(-1, routers, experts)

        def balance(router: int, own: Tensor, owners: Tensor) -> Tensor:
            return (record.probabilities[router]()[own] * shares[owners, router]).sum(1)

        def z_loss(router: int, own: Tensor, _: Tensor) -> Tensor:
            return record.logits[router][own].float().logsumexp(1).square()

        def terms(term: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor]:
            # Made again in backward, or several copies of [tokens, routers, experts] would stay.
            each = [checkpoint(term, n, *inputs, use_reentrant=False) for n in range(routers)]
            return (torch.stack(each).sum(0),)

        own = torch.arange(len(record.choices[0]), device=policy.device)
        kinds = {"router_loss": balance, "router_z_loss": z_loss}
        return {
            name: policy.read(partial(terms, kinds[name]), own, tokens, rows, owners)[0]
            for name in self.losses
        }

    def _whole_load(self, ranks: ParallelDims) -> np.ndarray:
        """The step's so far, [routers, experts]. All ranks must call this together."""
        none = np.zeros(self._shape[0] * self._experts, np.int64)
        own = none if self._load is None else self._load.cpu().numpy()
        return np.sum(ranks.gather(own), axis=0).reshape(-1, self._experts)

    def move_biases(self, ranks: ParallelDims, rate: float) -> None:
        """After an update, lower the bias of experts above the mean load, and raise the rest."""
        whole = self._whole_load(ranks)
        load, self._earlier_load = whole - self._earlier_load, whole
        signs = np.sign(load.sum(1, keepdims=True) - load * self._experts).astype(np.float32)
        for bias, sign in zip(expert_biases(self._policy.model), signs, strict=True):
            bias.add_(upload(sign, bias.device), alpha=rate)

    def load_metrics(self, ranks: ParallelDims, most_listed: int) -> Metrics:
        """How trained tokens were spread since the last call. All ranks must call this together."""
        counts, self._load, self._earlier_load = self._whole_load(ranks), None, 0
        if not counts.any():
            return {}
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
        self._earlier_load = 0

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
