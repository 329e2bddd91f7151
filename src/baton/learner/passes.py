"""Forward passes that give the log-probabilities of responses, fast or plain.

Both are generators. The caller runs each micro-batch's backward pass before it asks for the next.

Ranks that share a sharded model must all run the same passes. One with less work than the others
runs fillers: passes over a token or two, whose gradient is zero.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import compress, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.learner.packing import Pack, pack, spread
from baton.model import Policy
from baton.model.activations import lean, recomputing
from baton.model.attention import Layout
from baton.model.ranks import Ranks
from baton.model.tree import Tree, fold
from baton.records import Example, TokenIds


class MicroBatch(NamedTuple):
    """The tensors hold the tokens with mask 1, example by example."""

    indices: list[int]
    logprobs: Tensor
    entropy: Tensor


def fast_passes(
    policy: Policy,
    examples: Sequence[Example],
    temperature: float,
    budget: int,
    recompute: Callable[[int], bool],
    ranks: Ranks,
) -> Iterator[MicroBatch]:
    filler = Example(policy.probe(), policy.probe()[:1], (1,), (0.0,), 0.0)
    for packed in _in_step(examples, budget, ranks):
        saving = partial(recomputing, policy.model) if recompute(packed.peak_tokens) else lean
        # A prompt's last token predicts the first of a response, so it goes with the responses.
        stems = {examples[i].prompt_ids[:-1] for batch in packed.micro_batches for i in batch}
        trunk = None
        if len(packed.micro_batches) > 1 and (any(stems) or policy.is_sharded):
            with saving():
                trunk = _Trunk(policy, sorted(stems if any(stems) else {(), filler.prompt_ids}))
        for indices in packed.micro_batches:
            if not indices:
                _end_filler(_tree_logprobs(policy, [filler], None, temperature)[0])
                continue
            with saving():
                result = _tree_logprobs(policy, [examples[i] for i in indices], trunk, temperature)
            yield MicroBatch(indices, *result)
        if trunk:
            trunk.backward()


def plain_passes(
    policy: Policy,
    examples: Sequence[Example],
    temperature: float,
    recompute: Callable[[int], bool],
    ranks: Ranks,
) -> Iterator[MicroBatch]:
    fillers = max(ranks.gather_in_copy(len(examples))) - len(examples)
    for index, example in enumerate(examples):
        tokens = example.prompt_ids + example.response_ids[:-1]
        saving: AbstractContextManager[None] = (
            recomputing(policy.model) if recompute(len(tokens)) else nullcontext()
        )
        with saving:
            logits = policy.plain_logits(tokens)
        rows = list(
            compress(range(len(example.prompt_ids) - 1, len(tokens)), example.response_mask)
        )
        logits = logits[torch.tensor(rows, device=policy.device)]
        logprobs = (logits.float() / temperature).log_softmax(-1)
        chosen = logprobs.gather(1, _targets([example], policy.device)[:, None]).squeeze(1)
        yield MicroBatch([index], chosen, torch.special.entr(logprobs.detach().exp()).sum(-1))
    for _ in range(fillers):
        _end_filler(policy.plain_logits(policy.probe()))


def _in_step(examples: Sequence[Example], budget: int, ranks: Ranks) -> Iterator[Pack]:
    """As many packs as on the other ranks, each with as many micro-batches. Some may be empty."""
    packs = sorted(pack(examples, budget), key=lambda packed: -len(packed.micro_batches))
    shapes = ranks.gather_in_copy([len(packed.micro_batches) for packed in packs])
    for place, counts in enumerate(zip_longest(*shapes, fillvalue=0)):
        yield spread(packs[place] if place < len(packs) else Pack([], 0), examples, max(counts))


def _end_filler(output: Tensor) -> None:
    if output.requires_grad:
        output.backward(torch.zeros_like(output))


class _Trunk:
    """Prompts that pass through the model once, for several micro-batches to attend to.

    Those see detached float32 copies of the keys and values, whose gradients add up until
    `backward` sends the sum through the prompts.
    """

    def __init__(self, policy: Policy, stems: list[TokenIds]) -> None:
        self._device = policy.device
        self._states: dict[int, tuple[Tensor, Tensor]] = {}
        tree = fold(stems, policy.device)
        self._paths = dict(zip(stems, tree.nodes, strict=True))
        self._size = len(tree.tokens)
        states = self._states  # a closure over `self` would make a cycle through the graph

        def record(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            states.setdefault(layer, (key, value))  # a recomputed layer comes by again
            return key, value

        output = policy.hidden(tree.tokens, tree.positions, Layout(tree.tiles, record))
        # FSDP2 gathers a layer for backward when its output gets a gradient, if only of zeros.
        self._output = output if policy.is_sharded and output.requires_grad else None
        self._copies = {
            layer: [part.detach().float().requires_grad_(part.requires_grad) for part in pair]
            for layer, pair in states.items()
        }

    def branch(self, batch: Sequence[Example]) -> tuple[Tree, Layout]:
        tree = fold(
            [example.prompt_ids[-1:] + example.response_ids[:-1] for example in batch],
            self._device,
            [self._paths[example.prompt_ids[:-1]] for example in batch],
            self._size,
        )
        return tree, Layout(tree.tiles, self._join)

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
        held_key, held_value = self._copies[layer]
        return torch.cat([held_key.to(key.dtype), key]), torch.cat(
            [held_value.to(key.dtype), value]
        )


def _tree_logprobs(
    policy: Policy, batch: Sequence[Example], trunk: _Trunk | None, temperature: float
) -> tuple[Tensor, Tensor]:
    if trunk:
        tree, layout = trunk.branch(batch)
    else:
        tree = fold([e.prompt_ids + e.response_ids[:-1] for e in batch], policy.device)
        layout = tree.layout()
    predictors = [
        nodes[-len(example.response_ids) :][np.array(example.response_mask, bool)]
        for nodes, example in zip(tree.nodes, batch, strict=True)
    ]
    rows = torch.as_tensor(np.concatenate(predictors), device=policy.device)
    hidden = policy.hidden(tree.tokens, tree.positions, layout).index_select(0, rows)
    return policy.head.logprobs(hidden, _targets(batch, policy.device), temperature)


def _targets(batch: Sequence[Example], device: torch.device) -> Tensor:
    tokens = [token for e in batch for token in compress(e.response_ids, e.response_mask)]
    return torch.tensor(tokens, device=device)
