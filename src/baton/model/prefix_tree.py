"""Sequences as a prefix tree, in which what they share passes through the model once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.attention import KeyPath, Run
from baton.device.memory import upload
from baton.records import TokenIds


@dataclass(frozen=True, slots=True)
class PrefixTree:
    """Sequences in one row of tokens."""

    tokens: Tensor  # [nodes], depth first
    positions: Tensor  # [nodes]
    runs: list[Run]
    nodes: list[KeyPath]  # for each sequence, the node of each of its tokens


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix."""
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
    for index in sorted(range(len(sequences)), key=lambda i: (tips[i], sequences[i])):
        sequence, prefix, known = sequences[index], prefixes[index], empty
        if last is not None and tips[last] == tips[index]:
            known = nodes[last][: shared_length(sequences[last], sequence)]
        new = len(sequence) - len(known)
        nodes[index] = np.concatenate([known, np.arange(len(tokens), len(tokens) + new)])
        tokens += sequence[len(known) :]
        positions += range(len(prefix) + len(known), len(prefix) + len(sequence))
        runs.append(Run(np.concatenate([prefix, nodes[index] + prefix_nodes]), new))
        last = index
    return PrefixTree(upload(tokens, device), upload(positions, device), runs, nodes)
