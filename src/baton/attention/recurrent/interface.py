"""What a recurrent back end is given, and what it implements.

A layer's states lie in a float32 *pool*, [slots, ...]. A pass is cut into *segments*: tokens that
follow one another without a branch. Each starts from the state in one slot and leaves its own in
another, so a shared prompt is computed once, and its gradient is the sum over its branches.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.attention.interface import Run

ZEROS, DISCARDED, FIRST_SLOT = 0, 1, 2  # the slots before any token, and of a state never read
NORM_EPSILON = 1e-6


class Convolution(NamedTuple):
    """A causal convolution of each channel. Its state is the last inputs, [taps - 1, channels]."""

    weight: Tensor  # [channels, taps]
    bias: Tensor | None
    has_silu: bool


class ScanInputs(NamedTuple):
    """A linear recurrence. With each head's state S, [key size, value size], a token does this:

        S = exp(decay) S;  S += key (x) change;  output = query S

    The change is the value, as in Mamba-2. With `beta` it is beta (value - key S), the delta rule,
    for which keys are brought to length 1, and queries to 1 / sqrt(key size).
    """

    query: Tensor  # [tokens, key heads, key size]. A key head serves some neighbouring heads.
    key: Tensor
    value: Tensor  # [tokens, heads, value size]
    decay: Tensor  # [tokens, heads], in float32
    beta: Tensor | None = None  # [tokens, heads]

    def rows(self, which: slice | Tensor) -> "ScanInputs":
        parts: list = [None if part is None else part[which] for part in self]
        return ScanInputs(*parts)


class RecurrentShape(NamedTuple):
    """A recurrent layer's sizes. One without heads is a convolution alone."""

    channels: int
    taps: int
    heads: int = 0
    key_heads: int = 0
    key_size: int = 0
    value_size: int = 0
    is_delta: bool = False

    @property
    def state_bytes(self) -> int:
        return 4 * (self.channels * (self.taps - 1) + self.heads * self.key_size * self.value_size)


class RecurrentPlan(ABC):
    """Both operations update `pool` in place, and return each token's output."""

    @abstractmethod
    def convolve(self, pool: Tensor, inputs: Tensor, layer: Convolution) -> Tensor:
        """`inputs` is [tokens, channels]."""

    @abstractmethod
    def scan(self, pool: Tensor, inputs: ScanInputs) -> Tensor: ...


class SegmentPlan(RecurrentPlan):
    """For training and for filling in prompts. It is differentiable if no slot is written twice."""

    @abstractmethod
    def __init__(self, segments: np.ndarray, device: torch.device) -> None:
        """Each row has a start, an end, and the slots read and written. Parents come first."""


class StepPlan(RecurrentPlan):
    """For decoding: each token advances the state in a slot of its own."""

    def __init__(self, slots: Tensor) -> None:
        self._slots = slots


def tree_segments(
    runs: Sequence[Run], held: Mapping[int, int], first_key: int, kept: Iterable[int] = ()
) -> tuple[np.ndarray, dict[int, int]]:
    """The segments of a prefix tree, and by key, the slot of each state that is stored.

    `held` has the states that earlier trees have left, in the first slots, and this tree's keys
    begin at `first_key`. Branch points get a slot, and so do the keys in `kept`.
    """
    runs = [run for run in runs if run.queries]
    parents = [int(path[-count - 1]) if len(path) > count else -1 for path, count in runs]
    stored = sorted({key for key in (*parents, *kept) if key >= first_key})
    slots = dict(held) | {key: slot for slot, key in enumerate(stored, FIRST_SLOT + len(held))}
    starts = np.cumsum([first_key, *(run.queries for run in runs)]).tolist()
    follows = dict(zip(starts, parents, strict=False))
    rows = []
    for start, end in pairwise(sorted({*starts, *(key + 1 for key in stored)})):
        parent = follows.get(start, start - 1)
        source = ZEROS if parent < 0 else slots[parent]
        rows.append((start - first_key, end - first_key, source, slots.get(end - 1, DISCARDED)))
    return np.array(rows, np.int64), slots
