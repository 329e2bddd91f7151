"""Sequences as a prefix tree, in which what they share passes through the model once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.attention import Kernels, KeyPath, Run
from baton.attention.recurrent.interface import FIRST_SLOT, tree_segments
from baton.device.memory import upload
from baton.model.recurrence import Recurrence
from baton.records import TokenIds


@dataclass(frozen=True, slots=True)
class PrefixTree:
    """Sequences in one row of tokens."""

    tokens: Tensor  # [nodes], depth first
    positions: Tensor  # [nodes]
    runs: list[Run]
    nodes: list[KeyPath]  # for each sequence, the node of each of its tokens
    order: list[int]  # for each run, its sequence
    first_key: int = 0  # those before it are an earlier tree's


class TreeStates:
    """The recurrent states at a tree's branch points. Other models get no `recurrence`."""

    def __init__(
        self,
        kernels: Kernels,
        tree: PrefixTree,
        kept: Sequence[int] = (),
        earlier: "TreeStates | None" = None,
    ) -> None:
        """The states after the nodes in `kept` stay in `pools`, for later trees to go on from."""
        self.recurrence: Recurrence | None = None
        self.pools: dict[int, Tensor] = {}
        self.slots: dict[int, int] = {}
        if not kernels.recurrent:
            return
        parents = {int(path[-n - 1]) for path, n in tree.runs if 0 < n < len(path)}
        taken = {k: slot for k, slot in earlier.slots.items() if k in parents} if earlier else {}
        held = {key: slot for slot, key in enumerate(taken, FIRST_SLOT)}
        segments, self.slots = tree_segments(tree.runs, held, tree.first_key, kept)
        # A closure over `self` would make a cycle through the graph.
        count, pools, device = FIRST_SLOT + len(self.slots), self.pools, kernels.device
        sources = earlier.pools if earlier else {}
        rows = upload([*taken.values()], device, torch.int64)

        def new_pool(layer: int, shape: tuple[int, ...]) -> Tensor:
            pool = torch.zeros(count, *shape, dtype=torch.float32, device=device)
            if taken:
                pool[FIRST_SLOT : FIRST_SLOT + len(taken)] = sources[layer].index_select(0, rows)
            if kept:
                pools.setdefault(layer, pool)  # a recomputed layer comes by again
            return pool

        self.recurrence = Recurrence([(kernels.segments(segments, device), slice(None))], new_pool)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix."""
    if first is second:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def prefix_tree(
    sequences: Sequence[TokenIds],
    device: torch.device,
    prefixes: Sequence[KeyPath] | None = None,
    prefix_nodes: int = 0,
) -> PrefixTree:
    """The tree of `sequences`, each of which may continue a prefix: a path in an earlier tree.

    The runs then index the earlier tree's `prefix_nodes` keys, followed by this tree's.
    """
    empty = np.zeros(0, np.int64)
    prefixes = prefixes or [empty] * len(sequences)
    tips = [int(prefix[-1]) if len(prefix) else -1 for prefix in prefixes]
    tokens: list[int] = []
    positions: list[int] = []
    runs: list[Run] = []
    nodes = [empty] * len(sequences)
    last = None
    # In sorted order, no earlier sequence shares more with a sequence than the one just before.
    order = sorted(range(len(sequences)), key=lambda i: (tips[i], sequences[i]))
    for index in order:
        sequence, prefix, known = sequences[index], prefixes[index], empty
        if last is not None and tips[last] == tips[index]:
            known = nodes[last][: shared_length(sequences[last], sequence)]
        new = len(sequence) - len(known)
        nodes[index] = np.concatenate([known, np.arange(len(tokens), len(tokens) + new)])
        tokens += sequence[len(known) :]
        positions += range(len(prefix) + len(known), len(prefix) + len(sequence))
        runs.append(Run(np.concatenate([prefix, nodes[index] + prefix_nodes]), new))
        last = index
    ids, places = (upload(np.array(each, np.int64), device) for each in (tokens, positions))
    return PrefixTree(ids, places, runs, nodes, order, prefix_nodes)
