"""The reference back end, in torch's operations on any device.

Segments of one *level* do not follow each other, and so run together. Within a chunk of tokens a
recurrence is a few matrix products (Yang et al., "Gated Delta Networks", 2024).
"""

from collections import defaultdict
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from baton.attention.interface import power_of_two
from baton.attention.recurrent.interface import (
    NORM_EPSILON,
    Convolution,
    ScanInputs,
    SegmentPlan,
    StepPlan,
)
from baton.device.memory import upload

_CHUNK = 64
_WORKED_ON = 2**26  # numbers, above which the heads go in groups


class Level:
    """Segments end to end, the longest first."""

    def __init__(self, segments: np.ndarray, device: torch.device) -> None:
        segments = segments[np.argsort(segments[:, 0] - segments[:, 1], kind="stable")]
        self.device, self.lengths = device, segments[:, 1] - segments[:, 0]
        self.host_tokens = np.concatenate([np.arange(*each[:2]) for each in segments])
        self.tokens = upload(self.host_tokens, device)
        self.sources, self.targets = upload(segments[:, 2:].T.copy(), device)
        self._owners = np.repeat(np.arange(len(segments)), self.lengths)
        self.host_bounds = np.r_[0, self.lengths.cumsum()]
        self._offsets = np.arange(len(self._owners)) - self.host_bounds[self._owners]
        self._histories: dict[int, list[Tensor]] = {}

    @cached_property
    def bounds(self) -> Tensor:
        return upload(self.host_bounds, self.device)

    @cached_property
    def chunks(self) -> tuple[int, list[int], Tensor]:
        """Their size, how many are a segment's first, second and so on, and each token's place."""
        size = min(_CHUNK, power_of_two(int(self.lengths[0])))
        counts = (self.lengths[:, None] > np.arange(0, self.lengths[0], size)).sum(0)
        numbers = (counts.cumsum() - counts)[self._offsets // size] + self._owners
        return size, counts.tolist(), upload(numbers * size + self._offsets % size, self.device)

    def with_history(self, before: int) -> list[Tensor]:
        """A row in which so many earlier inputs stand before each segment.

        Returns its order, among all those and then the tokens; each token's place in it; and the
        places of each segment's last inputs.
        """
        if before not in self._histories:
            numbers, tokens = np.arange(len(self.lengths)), np.arange(len(self._owners))
            firsts = (self.host_bounds[:-1] + before * numbers)[:, None] + np.arange(before)
            places = tokens + before * (self._owners + 1)
            parts = np.r_[firsts.ravel(), places].argsort(), places, firsts + self.lengths[:, None]
            self._histories[before] = [upload(part, self.device) for part in parts]
        return self._histories[before]


class ChunkedSegments(SegmentPlan):
    def __init__(self, segments: np.ndarray, device: torch.device) -> None:
        depths: dict[int, int] = {}  # of the slots written so far
        levels = defaultdict(list)
        for segment in segments:
            depths[segment[3]] = depth = depths.get(segment[2], -1) + 1
            levels[depth].append(segment)
        self._levels = [Level(np.stack(level), device) for level in levels.values()]
        order = np.concatenate([level.host_tokens for level in self._levels])
        self._order, self._back = upload(order, device), upload(order.argsort(), device)
        self._sizes = [len(level.tokens) for level in self._levels]

    def convolve(self, pool: Tensor, inputs: Tensor, layer: Convolution) -> Tensor:
        outputs = []
        for level, own in zip(self._levels, self._by_level(inputs), strict=True):
            order, places, lasts = level.with_history(pool.shape[1])
            earlier = pool.index_select(0, level.sources).flatten(0, 1).to(own.dtype)
            row = torch.cat([earlier, own]).index_select(0, order)
            outputs.append(self._convolved(row, layer).index_select(0, places))
            pool[level.targets] = row[lasts].float()
        return torch.cat(outputs).index_select(0, self._back)

    def scan(self, pool: Tensor, inputs: ScanInputs) -> Tensor:
        outputs, parts = [], [self._by_level(part) for part in inputs if part is not None]
        for level, *own in zip(self._levels, *parts, strict=True):
            initial = pool.index_select(0, level.sources)
            output, pool[level.targets] = self._scanned(level, initial, ScanInputs(*own))
            outputs.append(output)
        return torch.cat(outputs).index_select(0, self._back)

    def _by_level(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.index_select(0, self._order).split(self._sizes)

    def _convolved(self, row: Tensor, layer: Convolution) -> Tensor:
        """Of one sequence, [tokens, channels]."""
        channels, taps = layer.weight.shape
        padded = F.pad(row.T, (taps - 1, 0))
        output = F.conv1d(padded, layer.weight[:, None], layer.bias, groups=channels).T
        return F.silu(output) if layer.has_silu else output

    def _scanned(self, level: Level, initial: Tensor, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
        """The outputs and the last states. What lies between takes many times their memory."""
        (size, counts, _), (_, heads, keys, values) = level.chunks, initial.shape
        numbers = sum(counts) * size * heads * (size + keys + values)
        pieces = min(-(-numbers // _WORKED_ON), 4)  # heads are independent
        while inputs.key.shape[1] % pieces:
            pieces -= 1
        run: Any = partial(checkpoint, _chunked, use_reentrant=False)
        run = run if torch.is_grad_enabled() else _chunked
        cut = [part.chunk(pieces, 1) for part in (initial, *inputs) if part is not None]
        outputs, states = zip(*(run(level, *own) for own in zip(*cut, strict=True)), strict=True)
        return torch.cat(outputs, 1), torch.cat(states, 1)


def _by_head(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """Each head's queries and keys in float32, at the lengths that the recurrence takes."""
    query, key = inputs.query.float(), inputs.key.float()
    if inputs.beta is not None:
        query, key = (
            each * (each.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
            for each in (query, key)
        )
        query = query * key.shape[-1] ** -0.5
    group = inputs.value.shape[1] // key.shape[1]
    return query.repeat_interleave(group, 1), key.repeat_interleave(group, 1)


def _chunked(level: Level, state: Tensor, *parts: Any) -> tuple[Tensor, Tensor]:
    inputs, (size, counts, places) = ScanInputs(*parts), level.chunks

    def in_chunks(rows: Tensor) -> Tensor:
        """[chunks, heads, size, ...]. Zeros fill a segment's last one, and change no state."""
        padded = rows.new_zeros(sum(counts) * size, *rows.shape[1:], dtype=torch.float32)
        return padded.index_copy(0, places, rows.float()).unflatten(0, (-1, size)).transpose(1, 2)

    query, key, change = map(in_chunks, (*_by_head(inputs), inputs.value))
    decay = in_chunks(inputs.decay[..., None])
    # Sums from token to token. Differences of sums from the chunk's start would lose digits.
    between = decay.expand(-1, -1, -1, size).tril(-1).cumsum(2).exp().tril()
    since_start = decay.cumsum(2).exp()
    terms = [change, query * since_start, query @ key.mT * between]
    terms += [key.mT * between[:, :, -1:], since_start[:, :, -1:]]
    if inputs.beta is not None:  # each token's change depends on those before it
        beta = in_chunks(inputs.beta[..., None])
        system, sides = beta * (key @ key.mT) * between, torch.cat([change, key * since_start], -1)
        solved = torch.linalg.solve_triangular(
            system, beta * sides, upper=False, unitriangular=True
        )
        terms[0], forgetting = solved.split([change.shape[-1], key.shape[-1]], -1)
        terms.append(forgetting)
    outputs, ended = [], []
    for running, change, reading, scores, writing, kept, *forgets in zip(
        counts, *(term.split(counts) for term in terms), strict=True
    ):
        if running < len(state):
            state, rest = state.split([running, len(state) - running])
            ended.append(rest)
        change = change - forgets[0] @ state if forgets else change
        outputs.append(reading @ state + scores @ change)
        state = kept * state + writing @ change
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, places)
    return output.to(inputs.value.dtype), torch.cat([state, *reversed(ended)])


class GatheredSteps(StepPlan):
    """Copies the states out of the pool and back."""

    def convolve(self, pool: Tensor, inputs: Tensor, layer: Convolution) -> Tensor:
        window = torch.cat([pool.index_select(0, self._slots), inputs[:, None].float()], 1)
        pool.index_copy_(0, self._slots, window[:, 1:])
        output = (window * layer.weight.T).sum(1)
        output = output if layer.bias is None else output + layer.bias
        return (F.silu(output) if layer.has_silu else output).to(inputs.dtype)

    def scan(self, pool: Tensor, inputs: ScanInputs) -> Tensor:
        query, key = (each[:, :, None] for each in _by_head(inputs))
        state = pool.index_select(0, self._slots).mul_(inputs.decay.exp()[..., None, None])
        change = inputs.value[:, :, None].float()
        if inputs.beta is not None:
            change = (change - key @ state) * inputs.beta[..., None, None]
        pool.index_copy_(0, self._slots, state.addcmul_(key.mT, change))
        return (query @ state).squeeze(2).to(inputs.value.dtype)
