"""Forward passes over examples, in micro-batches that fit the device.

Ranks that share a sharded model must all run the same passes. One with less work than the others
runs fillers: passes over a token or two, whose gradient is zero.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from baton.config import TrainConfig
from baton.device.hardware import free_bytes
from baton.learner.heads import OutputHead, Outputs
from baton.learner.micro_batch import MicroBatch
from baton.learner.packing import TokenBudget
from baton.learner.padded_passes import PaddedPasses, length_of
from baton.learner.routing import RoutingReplay
from baton.learner.tree_passes import TreePasses
from baton.model import Policy
from baton.parallel.mesh import ParallelDims
from baton.records import Example


class ForwardRunner:
    """Runs a model over examples, on whichever path it takes. All ranks call it together."""

    def __init__(
        self,
        policy: Policy,
        config: TrainConfig,
        ranks: ParallelDims,
        gradient_bytes: int = 0,
        replay: RoutingReplay | None = None,
    ) -> None:
        self._policy, self._config, self._ranks = policy, config, ranks
        self._passes = (TreePasses if policy.fast else PaddedPasses)(policy, ranks, replay)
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

    @torch.no_grad()
    def read_all(self, examples: Sequence[Example], head: OutputHead) -> list[Outputs]:
        """All of the head's outputs for each example, on the host."""
        found: dict[int, Outputs] = {}
        for micro in self.passes(examples, head):
            lengths = [example.trained for example in micro.examples]
            parts = zip(*(output.cpu().split(lengths) for output in micro.outputs), strict=True)
            found.update(zip(micro.indices, parts, strict=True))
        self._policy.settle()
        return [found[index] for index in range(len(examples))]

    def passes(self, examples: Sequence[Example], head: OutputHead) -> Iterator[MicroBatch]:
        """The forward passes. The caller runs each one's backward before it asks for the next."""
        policy = self._policy
        if policy.fast:
            cost, held = policy.cost, max((len(e.prompt_ids) for e in examples), default=0)
        else:  # no prompt is held for other micro-batches
            longest = max(map(length_of, examples), default=0)
            cost, held = policy.batched_cost(longest), 0
        spans = [span for example in examples for span in example.images]
        if spans and policy.encoder.source.key != "model.path":
            policy.encoder.check(spans)
        if spans and policy.encoder.is_trained:
            share = max(sum(s.end - s.start for s in e.images) / length_of(e) for e in examples)
            cost = cost.with_tower(policy.encoder.source.config, policy.dtype, share)
        budget = TokenBudget.choose(self._config, cost, policy.tuning, self._free, held)
        if not torch.is_grad_enabled():
            budget = replace(budget, recompute=False)
        return self._passes(examples, head, budget)
