"""Forward passes over examples, in micro-batches that fit the device.

Ranks that share a sharded model must all run the same passes. One with less work than the others
runs fillers: passes over a token or two, whose gradient is zero.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress, zip_longest

import torch
from torch import Tensor

from baton.config import TrainConfig
from baton.device.hardware import free_bytes
from baton.device.memory import upload
from baton.learner.heads import OutputHead, Outputs
from baton.learner.micro_batch import MicroBatch, backward_zeros, target_ids
from baton.learner.packing import TokenBudget, units
from baton.learner.routing import RoutingReplay
from baton.learner.tree_passes import TreePasses
from baton.model import Policy
from baton.model.activations import full_recomputation
from baton.parallel.mesh import ParallelDims
from baton.records import Example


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
        self._policy, self._config, self._ranks = policy, config, ranks
        self._tree_passes = TreePasses(policy, ranks, replay)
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
        return (self._tree_passes if policy.fast else self._plain_passes)(examples, head, budget)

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
        return head.plain(logits.float(), target_ids([example], policy.device))
