"""Fold sequences into a prefix tree, so that what they share passes through the model once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.device.upload import upload
from baton.model.attention import Layout, Path, Tiles, tile_runs
from baton.records import TokenIds


@dataclass(frozen=True, slots=True)
class Tree:
    tokens: Tensor  # [nodes], depth first
    positions: Tensor  # [nodes]
    tiles: list[Tiles]
    nodes: list[Path]  # for each sequence, the node of each of its tokens

    def layout(self) -> Layout:
        """Attend within the tree alone."""
        return Layout(self.tiles, lambda _, key, value: (key, value))


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def fold(
    sequences: Sequence[TokenIds],
    device: torch.device,
    stems: Sequence[Path] | None = None,
    stem_nodes: int = 0,
) -> Tree:
    """Fold `sequences`, each of which may continue a stem: a path in an earlier tree.

    The tiles then index the earlier tree's `stem_nodes` keys, followed by this tree's.
    """
    empty = np.zeros(0, np.int64)
    stems = stems or [empty] * len(sequences)
    tips = [int(stem[-1]) if len(stem) else -1 for stem in stems]
    tokens: list[int] = []
    positions: list[int] = []
    runs: list[tuple[Path, int]] = []
    nodes = [empty] * len(sequences)
    last = None
    # In sorted order, no earlier sequence shares more with a sequence than the one just before.
    for index in sorted(range(len(sequences)), key=lambda i: (tips[i], sequences[i])):
        sequence, stem, known = sequences[index], stems[index], empty
        if last is not None and tips[last] == tips[index]:
            known = nodes[last][: shared_length(sequences[last], sequence)]
        new = len(sequence) - len(known)
        nodes[index] = np.concatenate([known, np.arange(len(tokens), len(tokens) + new)])
        tokens += sequence[len(known) :]
        positions += range(len(stem) + len(known), len(stem) + len(sequence))
        runs.append((np.concatenate([stem, nodes[index] + stem_nodes]), new))
        last = index
    return Tree(upload(tokens, device), upload(positions, device), tile_runs(runs, device), nodes)
