"""Forward passes that give a readout for each trained token, fast or plain.

Both are generators. The caller runs each micro-batch's backward pass before it asks for the next.

Ranks that share a sharded model must all run the same passes. One with less work than the others
runs fillers: passes over a token or two, whose gradient is zero.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import compress, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.device.upload import upload
from baton.learner.packing import Pack, pack, recut
from baton.learner.readouts import Outputs, Readout
from baton.learner.routes import Routes
from baton.model import Policy
from baton.model.activations import lean, recomputing
from baton.model.attention import Layout
from baton.model.ranks import Ranks
from baton.model.tree import Tree, fold
from baton.records import Example, TokenIds


class MicroBatch(NamedTuple):
    """The tensors hold the tokens with mask 1, example by example."""

    indices: list[int]
    outputs: Outputs


def fast_passes(
    policy: Policy,
    examples: Sequence[Example],
    readout: Readout,
    budget: int,
    recompute: Callable[[int], bool],
    ranks: Ranks,
    routes: Routes | None = None,
) -> Iterator[MicroBatch]:
    filler = Example(policy.probe(), policy.probe()[:1], (1,), (0.0,), 0.0)
    for packed in _in_step(examples, budget, ranks):
        saving = partial(recomputing, policy.model) if recompute(packed.peak_tokens) else lean
        # A prompt's last token predicts the first of a response, so it goes with the responses.
        members = [examples[index] for batch in packed.micro_batches for index in batch]
        stems = {e.prompt_ids[:-1]: e.routes for e in sorted(members, key=lambda e: bool(e.routes))}
        trunk = None
        if len(packed.micro_batches) > 1 and (any(stems) or policy.is_sharded):
            with saving():
                held = stems if any(stems) else dict.fromkeys([(), filler.prompt_ids], b"")
                trunk = _Trunk(policy, held, routes)
        for indices in packed.micro_batches:
            batch, behind = ([examples[i] for i in indices], trunk) if indices else ([filler], None)
            with saving():
                result = _read_tree(policy, batch, behind, readout, routes)
            if indices:
                yield MicroBatch(indices, result)
            else:
                _end_filler(result[0])
        if trunk:
            trunk.backward()


def plain_passes(
    policy: Policy,
    examples: Sequence[Example],
    readout: Readout,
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
        logits = logits[upload(rows, policy.device)]
        yield MicroBatch([index], readout.plain(logits.float(), _targets([example], policy.device)))
    for _ in range(fillers):
        _end_filler(policy.plain_logits(policy.probe()))


def _in_step(examples: Sequence[Example], budget: int, ranks: Ranks) -> Iterator[Pack]:
    """As many packs as on the other ranks, each with as many micro-batches. Some may be empty."""
    packs = sorted(pack(examples, budget), key=lambda packed: -len(packed.micro_batches))
    shapes = ranks.gather_in_copy([(len(p.micro_batches), p.peak_tokens) for p in packs])
    for place, sizes in enumerate(zip_longest(*shapes, fillvalue=(0, 0))):
        count, peak = map(max, zip(*sizes, strict=True))
        own = recut(packs[place] if place < len(packs) else Pack([], 0), examples, count)
        # Ranks that exchange tokens for their experts must all recompute, or none.
        yield Pack(own.micro_batches, peak) if ranks.parallel.expert > 1 else own


def _end_filler(output: Tensor) -> None:
    if output.requires_grad:
        output.backward(torch.zeros_like(output))


class _Trunk:
    """Prompts that pass through the model once, for several micro-batches to attend to.

    Those see detached float32 copies of the keys and values, whose gradients add up until
    `backward` sends the sum through the prompts.
    """

    def __init__(
        self, policy: Policy, stored: dict[TokenIds, bytes], routes: Routes | None
    ) -> None:
        """`stored` has each stem's routes."""
        stems = sorted(stored)
        self._device = policy.device
        self._states: dict[int, tuple[Tensor, Tensor]] = {}
        tree = fold(stems, policy.device)
        self._paths = dict(zip(stems, tree.nodes, strict=True))
        self._size = len(tree.tokens)
        states = self._states  # a closure over `self` would make a cycle through the graph

        def record(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            states.setdefault(layer, (key, value))  # a recomputed layer comes by again
            return key, value

        paths = [(nodes, stored[stem], 0) for stem, nodes in self._paths.items()]
        route = routes.for_pass(self._size, paths) if routes else None
        output = policy.hidden(tree.tokens, tree.positions, Layout(tree.tiles, record, route))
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


def _read_tree(
    policy: Policy,
    batch: Sequence[Example],
    trunk: _Trunk | None,
    readout: Readout,
    routes: Routes | None,
) -> Outputs:
    if trunk:
        tree, layout = trunk.branch(batch)
    else:
        tree = fold([e.prompt_ids + e.response_ids[:-1] for e in batch], policy.device)
        layout = tree.layout()
    predictors = [
        nodes[-len(example.response_ids) :][np.array(example.response_mask, bool)]
        for nodes, example in zip(tree.nodes, batch, strict=True)
    ]
    if routes:
        starts = [len(e.prompt_ids) - 1 if trunk else 0 for e in batch]
        paths = list(zip(tree.nodes, [e.routes for e in batch], starts, strict=True))
        layout = replace(layout, route=routes.for_pass(len(tree.tokens), paths))
    states, read = policy.hidden(tree.tokens, tree.positions, layout), partial(readout.fast, policy)
    rows, targets = np.concatenate(predictors), _targets(batch, policy.device)
    return policy.read(read, states, len(tree.tokens), rows, targets)


def _targets(batch: Sequence[Example], device: torch.device) -> Tensor:
    tokens = [token for e in batch for token in compress(e.response_ids, e.response_mask)]
    return upload(tokens, device)
