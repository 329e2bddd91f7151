"""Forward passes over examples, in micro-batches that fit the device.

Ranks that share a sharded model must all run the same passes. One with less work than the others
runs fillers: passes over a token or two, whose gradient is zero.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, zip_longest
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from baton.attention import KeyPath
from baton.config import TrainConfig
from baton.device.hardware import free_bytes
from baton.device.memory import upload
from baton.learner.micro_batches import plan_passes
from baton.learner.packing import TokenBudget, units
from baton.model import Policy
from baton.model.activations import full_recomputation, recomputation
from baton.model.architectures import attention_span
from baton.model.attention import AttentionMetadata, Route
from baton.model.loading import value_head
from baton.model.policy import ROUTE_DTYPE
from baton.model.prefix_tree import PrefixTree, prefix_tree
from baton.parallel.mesh import ParallelDims
from baton.records import Example, Metrics, TokenIds

Outputs = tuple[Tensor, ...]  # each [tokens]


class OutputHead(Protocol):
    """What a pass reads from the model for the trained tokens, whose ids are `targets`."""

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        """From the last layer's states, [tokens, hidden]."""

    def plain(self, logits: Tensor, targets: Tensor) -> Outputs:
        """From the model's own logits, [tokens, vocabulary] in float32."""


@dataclass(frozen=True, slots=True)
class LogProbs:
    """Log-probabilities and entropies."""

    temperature: float
    trains_entropy: bool = False

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        return policy.head.logprobs(hidden, targets, self.temperature)

    def plain(self, logits: Tensor, targets: Tensor) -> Outputs:
        logprobs = (logits / self.temperature).log_softmax(-1)
        every = logprobs if self.trains_entropy else logprobs.detach()
        every = every.clamp(min=-1e4)  # a token that is ruled out would give 0 times infinity
        probs = every.exp()
        total = probs.detach().sum(-1)  # over 1 on a CPU, whose softmax loses small terms
        chosen, entropy = logprobs.gather(1, targets[:, None]).squeeze(1), -(probs * every).sum(-1)
        return chosen - total.log(), entropy / total + total.log()


@dataclass(frozen=True, slots=True)
class Energies:
    """The squared norm of a log-probability's gradient on the logits: 1 - 2p + sum(p^2)."""

    temperature: float

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        head, temperature = policy.head, self.temperature
        chosen = head.logprobs(hidden, targets, temperature)[0].exp()
        return ((1 - 2 * chosen + head.collisions(hidden, temperature)).clamp(min=0),)

    def plain(self, logits: Tensor, targets: Tensor) -> Outputs:
        errors = (logits / self.temperature).softmax(-1)
        errors /= errors.sum(-1, keepdim=True).detach()
        errors[torch.arange(len(targets), device=targets.device), targets] -= 1
        return (errors.square_().sum(-1),)


class Values:
    """A critic's value of the state in which each token was sampled."""

    def fast(self, policy: Policy, hidden: Tensor, targets: Tensor) -> Outputs:
        head = value_head(policy.model)
        bias = None if head.bias is None else head.bias.float()
        return (F.linear(hidden.float(), head.weight.float(), bias).squeeze(1),)

    def plain(self, logits: Tensor, targets: Tensor) -> Outputs:
        return (logits.squeeze(1),)


class MicroBatch(NamedTuple):
    """One forward pass's examples, and its outputs for their tokens with mask 1, end to end."""

    indices: list[int]  # of the examples, among those that the passes were given
    examples: list[Example]
    outputs: Outputs

    def by_example(self) -> dict[int, Tensor]:
        """The first output, by each example's index."""
        lengths = [sum(example.response_mask) for example in self.examples]
        return dict(zip(self.indices, self.outputs[0].detach().split(lengths), strict=True))

    def joined(self, rows: Sequence[Tensor]) -> Tensor:
        """This micro-batch's tokens, from a tensor for each of all examples."""
        return torch.cat([rows[index] for index in self.indices])

    def per_token(self, values: Sequence[float | Sequence[float]]) -> Tensor:
        return per_token(values, self.examples, self.outputs[0].device)


def per_token(
    values: Sequence[float | Sequence[float]], examples: Sequence[Example], device: torch.device
) -> Tensor:
    """One number for each trained token, from one for each example or for each of its tokens."""
    flat: list[float] = []
    for value, example in zip(values, examples, strict=True):
        flat += value if isinstance(value, Sequence) else [value] * sum(example.response_mask)
    return upload(flat, device, torch.float32)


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


class ForwardRunner:
    """Runs a model over examples, on the fast path or the plain one. All ranks call it together."""

    def __init__(
        self,
        policy: Policy,
        config: TrainConfig,
        ranks: ParallelDims,
        gradient_bytes: int = 0,
        replay: RoutingReplay | None = None,
    ) -> None:
        self._policy, self._config, self._ranks, self._replay = policy, config, ranks, replay
        self._reserved = gradient_bytes + policy.gathered_bytes
        self.measure_memory()

    def measure_memory(self) -> None:
        """Size micro-batches by what is free now. Call it again after loading another model."""
        self._free = free_bytes(self._policy.device) - self._reserved
        if self._ranks.parallel.size > 1:  # they exchange activations, so must choose alike
            self._free = min(self._ranks.gather_in_replica(self._free))

    @torch.no_grad()
    def read(self, examples: Sequence[Example], head: OutputHead) -> list[Tensor]:
        """The head's first output for each example, [its tokens with mask 1]."""
        found: dict[int, Tensor] = {}
        for micro in self.passes(examples, head):
            found |= micro.by_example()
        self._policy.settle()
        return [found[index] for index in range(len(examples))]

    def passes(self, examples: Sequence[Example], head: OutputHead) -> Iterator[MicroBatch]:
        """The forward passes. The caller runs each one's backward before it asks for the next."""
        policy = self._policy
        longest = max((len(example.prompt_ids) for example in examples), default=0)
        budget = TokenBudget.choose(self._config, policy.cost, policy.tuning, self._free, longest)
        if not torch.is_grad_enabled():
            budget = replace(budget, recompute=False)
        return (self._fast_passes if policy.fast else self._plain_passes)(examples, head, budget)

    def _fast_passes(
        self, examples: Sequence[Example], head: OutputHead, budget: TokenBudget
    ) -> Iterator[MicroBatch]:
        policy = self._policy
        filler = Example(policy.probe(), policy.probe()[:1], (1,), (0.0,), 0.0)
        span = attention_span(policy.model.config)
        for packed in plan_passes(examples, budget, span, self._ranks.gather_in_replica):
            members = [examples[index] for batch in packed.micro_batches for index in batch]
            members.sort(key=lambda example: bool(example.routes))
            # A prompt's last token predicts the first of a response, so it goes with the responses.
            routes = {example.prompt_ids[:-1]: example.routes for example in members}
            prefix = None
            if packed.holds_prompts and (any(routes) or policy.is_sharded):
                with recomputation(policy.model, max(packed.recomputed)):
                    routes = routes if any(routes) else dict.fromkeys([(), filler.prompt_ids], b"")
                    prefix = _SharedPrefix(policy, routes, self._replay)
            for indices, share in zip(packed.micro_batches, packed.recomputed, strict=True):
                batch = [examples[index] for index in indices]
                with recomputation(policy.model, share):
                    outputs = self._tree_pass(batch or [filler], prefix if batch else None, head)
                if batch:
                    yield MicroBatch(indices, batch, outputs)
                else:
                    backward_zeros(outputs[0])
            if prefix:
                prefix.backward()

    def _tree_pass(
        self, batch: Sequence[Example], prefix: "_SharedPrefix | None", head: OutputHead
    ) -> Outputs:
        policy = self._policy
        if prefix:
            tree, metadata = prefix.branch(batch)
        else:
            tree = prefix_tree([e.prompt_ids + e.response_ids[:-1] for e in batch], policy.device)
            metadata = AttentionMetadata(policy.kernels.tree(tree.runs))
        predictors = [
            nodes[-len(example.response_ids) :][np.array(example.response_mask, bool)]
            for nodes, example in zip(tree.nodes, batch, strict=True)
        ]
        if self._replay:
            starts = [len(e.prompt_ids) - 1 if prefix else 0 for e in batch]
            paths = list(zip(tree.nodes, [e.routes for e in batch], starts, strict=True))
            metadata = replace(metadata, route=self._replay.for_pass(len(tree.tokens), paths))
        states = policy.hidden(tree.tokens, tree.positions, metadata)
        rows, targets = np.concatenate(predictors), _targets(batch, policy.device)
        return policy.read(partial(head.fast, policy), states, len(tree.tokens), rows, targets)

    def _plain_passes(
        self, examples: Sequence[Example], head: OutputHead, budget: TokenBudget
    ) -> Iterator[MicroBatch]:
        policy, runs = self._policy, units(examples)
        counts = self._ranks.gather_in_replica(list(map(len, runs)))
        for place, sizes in enumerate(zip_longest(*counts, fillvalue=0)):
            indices = runs[place] if place < len(runs) else []
            batch = [examples[index] for index in indices]
            parts = [self._plain_pass(example, head, budget) for example in batch]
            # Joined to the others by no element, a filler goes through their backward pass.
            fillers = [policy.plain_logits(policy.probe()) for _ in range(max(sizes) - len(batch))]
            nothing = [logits[:0, 0].float() for logits in fillers]
            if batch:
                outputs = (torch.cat([*each, *nothing]) for each in zip(*parts, strict=True))
                yield MicroBatch(indices, batch, tuple(outputs))
            else:
                backward_zeros(torch.cat(nothing))

    def _plain_pass(self, example: Example, head: OutputHead, budget: TokenBudget) -> Outputs:
        policy, tokens = self._policy, example.prompt_ids + example.response_ids[:-1]
        with full_recomputation(policy.model, math.ceil(budget.recomputed(len(tokens)))):
            logits = policy.plain_logits(tokens)
        rows = compress(range(len(example.prompt_ids) - 1, len(tokens)), example.response_mask)
        logits = logits[upload(list(rows), policy.device)]
        return head.plain(logits.float(), _targets([example], policy.device))


def backward_zeros(output: Tensor) -> None:
    """Run a pass's backward for the sake of the other ranks, adding nothing to the gradient."""
    if output.requires_grad:
        output.backward(torch.zeros_like(output))


class _SharedPrefix:
    """Prompts that pass through the model once, for several micro-batches to attend to.

    Those see detached float32 copies of the keys and values, whose gradients add up until
    `backward` sends the sum through the prompts.
    """

    def __init__(
        self, policy: Policy, routes: dict[TokenIds, bytes], replay: RoutingReplay | None
    ) -> None:
        """`routes` has each prefix, with the sampler's choices of experts for it."""
        prefixes = sorted(routes)
        self._device, self._kernels = policy.device, policy.kernels
        self._states: dict[int, tuple[Tensor, Tensor]] = {}
        tree = prefix_tree(prefixes, policy.device)
        self._paths = dict(zip(prefixes, tree.nodes, strict=True))
        self._size = len(tree.tokens)
        states = self._states  # a closure over `self` would make a cycle through the graph

        def record(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            states.setdefault(layer, (key, value))  # a recomputed layer comes by again
            return key, value

        paths = [(nodes, routes[prefix], 0) for prefix, nodes in self._paths.items()]
        route = replay.for_pass(self._size, paths) if replay else None
        metadata = AttentionMetadata(policy.kernels.tree(tree.runs), record, route)
        output = policy.hidden(tree.tokens, tree.positions, metadata)
        # FSDP2 gathers a layer for backward when its output gets a gradient, if only of zeros.
        self._output = output if policy.is_sharded and output.requires_grad else None
        self._copies = {
            layer: [part.detach().float().requires_grad_(part.requires_grad) for part in pair]
            for layer, pair in states.items()
        }

    def branch(self, batch: Sequence[Example]) -> tuple[PrefixTree, AttentionMetadata]:
        tree = prefix_tree(
            [example.prompt_ids[-1:] + example.response_ids[:-1] for example in batch],
            self._device,
            [self._paths[example.prompt_ids[:-1]] for example in batch],
            self._size,
        )
        return tree, AttentionMetadata(self._kernels.tree(tree.runs), self._join)

    def backward(self) -> None:
        pairs = [
            (state, copy.grad.to(state.dtype))
            for layer, copies in self._copies.items()
            for state, copy in zip(self._states[layer], copies, strict=True)
            if copy.grad is not None
        ]
        if self._output is not None:
            pairs.append((self._output, torch.zeros_like(self._output)))
        if pairs:
            torch.autograd.backward([state for state, _ in pairs], [grad for _, grad in pairs])
        self._output = None
        self._states.clear()
        self._copies.clear()

    def _join(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        held_key, held_value = (copy.to(key.dtype) for copy in self._copies[layer])
        return torch.cat([held_key, key]), torch.cat([held_value, value])


def _targets(batch: Sequence[Example], device: torch.device) -> Tensor:
    tokens = [token for e in batch for token in compress(e.response_ids, e.response_mask)]
    return upload(tokens, device)
