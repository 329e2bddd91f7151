"""Passes through the model's own forward: padded batches, or on the plain path single sequences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch

from baton.device.memory import upload
from baton.learner.heads import OutputHead, Outputs
from baton.learner.micro_batch import MicroBatch, backward_zeros, target_ids
from baton.learner.packing import TokenBudget, units
from baton.learner.routing import RoutingReplay
from baton.model import Policy
from baton.model.activations import full_recomputation
from baton.model.attention import Route
from baton.model.batched_path import padded_states
from baton.model.routing import routed
from baton.parallel.mesh import ParallelDims
from baton.records import Example, TokenIds

_PASS = 1 / 8  # of the budget: about what a further pass costs
_KEYS = 1 / 4  # of a token's activations: at most what a copy of its keys and values takes


class _Batch(NamedTuple):
    """The examples of a micro-batch."""

    indices: list[int]
    tokens: int  # with the padding
    shares_prompt: bool = False  # which then goes through the model first, and once


class PaddedPasses:
    def __init__(self, policy: Policy, ranks: ParallelDims, replay: RoutingReplay | None) -> None:
        self._policy, self._ranks, self._replay = policy, ranks, replay
        policy.speed_up()  # a sharded model is not the one probed

    def __call__(
        self, examples: Sequence[Example], head: OutputHead, budget: TokenBudget
    ) -> Iterator[MicroBatch]:
        policy, is_batched = self._policy, self._policy.path == "batched"
        filler = Example(policy.probe(), policy.probe()[:1], (1,), (0.0,), 0.0)
        runs = units(examples)
        shares = policy.branching and not self._replay  # whose routing is that of a single pass
        batches, rest = _by_prompt(examples, runs, budget) if shares else ([], runs)
        batches += _by_length(examples, rest, budget.tokens if is_batched else 0)
        own = [1 + each.shares_prompt if is_batched else len(each.indices) for each in batches]
        counts = zip_longest(own, *self._ranks.gather_in_replica(own), fillvalue=0)
        for number, (count, *others) in enumerate(counts):
            indices, tokens, shares_prompt = batches[number] if count else _Batch([], 0)
            batch = [examples[index] for index in indices]
            passes = [batch] if is_batched and batch else [[example] for example in batch]
            # A layer that ran again would add to the cache again.
            recomputed = 0 if shares_prompt else budget.recomputed(tokens)
            with routed(policy.model, self._route(batch)):
                with full_recomputation(policy.model, recomputed):
                    parts = [self._pass(rows, head, shares_prompt) for rows in passes]
                    fillers = [self._pass([filler], head) for _ in range(max(others) - count)]
                # Joined to the others by no element, a filler goes through their backward pass.
                parts += [tuple(output[:0] for output in outputs) for outputs in fillers]
                outputs = tuple(map(torch.cat, zip(*parts, strict=True)))
                if batch:
                    yield MicroBatch(indices, batch, outputs)
                else:
                    backward_zeros(outputs[0])

    def _route(self, batch: Sequence[Example]) -> Route | None:
        """The routers see the padded rows one after the other."""
        if not (self._replay and batch):
            return None
        width = max(map(length_of, batch))
        paths = [(n * width + np.arange(length_of(e)), e.routes, 0) for n, e in enumerate(batch)]
        return self._replay.for_pass(len(batch) * width, paths)

    def _pass(
        self, batch: Sequence[Example], head: OutputHead, shares_prompt: bool = False
    ) -> Outputs:
        policy = self._policy
        if shares_prompt and policy.branching:
            responses, starts = [e.response_ids[:-1] for e in batch], [0] * len(batch)
            states = policy.branching.states(
                policy, batch[0].prompt_ids, responses, batch[0].images
            )
        else:
            sequences = [e.prompt_ids + e.response_ids[:-1] for e in batch]
            states = padded_states(policy, sequences, [e.images for e in batch])
            starts = [len(e.prompt_ids) - 1 for e in batch]
        predictors = [
            row * states.shape[1] + start + np.flatnonzero(e.response_mask)
            for row, (e, start) in enumerate(zip(batch, starts, strict=True))
        ]
        rows = upload(np.concatenate(predictors), policy.device)
        hidden = states.flatten(0, 1).index_select(0, rows)
        return head.fast(policy, hidden, target_ids(batch, head, policy.device))


def length_of(example: Example) -> int:
    """The tokens that go through the model."""
    return len(example.prompt_ids) + len(example.response_ids) - 1


def _by_prompt(
    examples: Sequence[Example], runs: list[list[int]], budget: TokenBudget
) -> tuple[list[_Batch], list[list[int]]]:
    """Micro-batches of responses to a prompt that is worth a pass of its own, and the other runs.

    Attention after a cache needs a mask, so that pays only where the prompt is much of the work.
    """
    groups: dict[TokenIds, list[list[int]]] = defaultdict(list)
    for run in runs:
        prompts = {examples[index].prompt_ids for index in run}
        has_later_image = any(min(examples[index].response_ids) < 0 for index in run)
        groups[prompts.pop() if len(prompts) == 1 and not has_later_image else ()].append(run)
    batches, rest = [], groups.pop((), [])
    for prompt, group in groups.items():
        group.sort(key=lambda run: _width(examples, run))
        while group:
            width = max(_width(examples, group[-1]) + 1 - len(prompt), 2)
            each, taken = width + _KEYS * len(prompt), [group.pop()]
            rows = len(taken[0])
            while group and len(prompt) + (rows + len(group[-1])) * each <= budget.tokens:
                rows += len(group[-1])
                taken.append(group.pop())
            indices, tokens = [i for run in taken for i in run], int(len(prompt) + rows * each)
            saved = sum(length_of(examples[i]) for i in indices) - len(prompt) - rows * width * 1.5
            if saved > _PASS * budget.tokens and not budget.recomputed(tokens):
                batches.append(_Batch(indices, tokens, shares_prompt=True))
            else:
                rest += taken
    return batches, rest


def _by_length(examples: Sequence[Example], runs: list[list[int]], budget: int) -> list[_Batch]:
    """Micro-batches of whole runs, the longest first, within `budget` with their padding."""
    batches: list[list[int]] = []
    width = real = 0
    for run in sorted(runs, key=lambda run: (-_width(examples, run), run)):
        own = sum(length_of(examples[index]) for index in run)
        padded = width * (len(batches[-1]) + len(run)) if batches else budget + 1
        if padded > budget or padded - real - own > _PASS * budget:
            batches.append([])
            width, real = _width(examples, run), 0
        batches[-1] += run
        real += own
    return [_Batch(indices, len(indices) * _width(examples, indices)) for indices in batches]


def _width(examples: Sequence[Example], indices: list[int]) -> int:
    return max(length_of(examples[index]) for index in indices)
