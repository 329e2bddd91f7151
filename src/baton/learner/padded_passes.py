"""Passes through the model's own forward: padded batches, or on the plain path single sequences."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np
import torch

from baton.device.memory import upload
from baton.learner.heads import OutputHead, Outputs
from baton.learner.micro_batch import MicroBatch, backward_zeros, target_ids
from baton.learner.packing import TokenBudget, units
from baton.model import Policy
from baton.model.activations import full_recomputation
from baton.model.batched_path import padded_states
from baton.parallel.mesh import ParallelDims
from baton.records import Example

_PADDING = 1 / 8  # of the budget: about what a further pass costs


class PaddedPasses:
    def __init__(self, policy: Policy, ranks: ParallelDims) -> None:
        self._policy, self._ranks = policy, ranks
        policy.speed_up()  # a sharded model is not the one probed

    def __call__(
        self, examples: Sequence[Example], head: OutputHead, budget: TokenBudget
    ) -> Iterator[MicroBatch]:
        policy, is_batched = self._policy, self._policy.path == "batched"
        filler = Example(policy.probe(), policy.probe()[:1], (1,), (0.0,), 0.0)
        batches = similar_lengths(examples, budget.tokens if is_batched else 0)
        counts = self._ranks.gather_in_replica([1 if is_batched else len(b) for b in batches])
        for indices, *sizes in zip_longest(batches, *counts, fillvalue=0):
            batch = [examples[index] for index in indices or ()]
            passes = [batch] if is_batched and batch else [[example] for example in batch]
            tokens = len(batch) * max(map(length_of, batch), default=0)
            with full_recomputation(policy.model, budget.recomputed(tokens)):
                parts = [self._pass(rows, head) for rows in passes]
                fillers = [self._pass([filler], head) for _ in range(max(sizes) - len(passes))]
            # Joined to the others by no element, a filler goes through their backward pass.
            parts += [tuple(output[:0] for output in outputs) for outputs in fillers]
            outputs = tuple(map(torch.cat, zip(*parts, strict=True)))
            if batch:
                yield MicroBatch(indices, batch, outputs)
            else:
                backward_zeros(outputs[0])

    def _pass(self, batch: Sequence[Example], head: OutputHead) -> Outputs:
        policy = self._policy
        states = padded_states(policy, [e.prompt_ids + e.response_ids[:-1] for e in batch])
        predictors = [
            row * states.shape[1] + len(e.prompt_ids) - 1 + np.flatnonzero(e.response_mask)
            for row, e in enumerate(batch)
        ]
        rows = upload(np.concatenate(predictors), policy.device)
        hidden = states.flatten(0, 1).index_select(0, rows)
        return head.fast(policy, hidden, target_ids(batch, policy.device))


def length_of(example: Example) -> int:
    """The tokens that go through the model."""
    return len(example.prompt_ids) + len(example.response_ids) - 1


def similar_lengths(examples: Sequence[Example], budget: int) -> list[list[int]]:
    """Micro-batches of whole units, the longest first, within `budget` with their padding."""
    lengths = list(map(length_of, examples))
    batches: list[list[int]] = []
    width = real = 0
    for run in sorted(units(examples), key=lambda run: -max(lengths[index] for index in run)):
        own = [lengths[index] for index in run]
        padded = width * (len(batches[-1]) + len(run)) if batches else budget + 1
        if padded > budget or padded - real - sum(own) > _PADDING * budget:
            batches.append([])
            width, real = max(own), 0
        batches[-1] += run
        real += sum(own)
    return batches
