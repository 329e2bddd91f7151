"""The reference back end, in torch's operations on any device.

A *tile* is some neighbouring queries. The keys that all of them see need no mask, and the others
are few, so masks grow with a pass's length and not with its square. The results of a tile's blocks
of keys are merged by their log-sum-exp.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from baton.attention.interface import (
    NO_WINDOW,
    DecodePlan,
    DecodeRows,
    KeyPath,
    LayerShape,
    Run,
    Scoring,
    TreePlan,
)
from baton.device.hardware import tuning
from baton.device.memory import upload

_GATHERED = 2**26  # numbers among the keys that one decoding call copies


class _Block(NamedTuple):
    keys: Tensor
    bias: Tensor | None  # [queries, keys]


class TiledTree(TreePlan):
    """On a CPU a block is one call of torch's flash attention, unless it has a soft cap."""

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        self._device, self._sizes = device, tuning(device)
        self._pieces = list(_tiles(runs, self._sizes.tile_queries))
        self._planned: dict[int | None, list[tuple[slice, list[_Block]]]] = {}

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> tuple[Tensor, ...]:
        output, heads = torch.empty_like(query), key.shape[1]
        lse = query.new_empty(*query.shape[:2], 1, dtype=torch.float32)
        for rows, blocks in self._plan(scoring.window, query.dtype):
            own = _grouped(query[rows], heads)
            parts = (_forward(own, *_gather(b, own, key, value), b.bias, scoring) for b in blocks)
            merged, total = next(parts)
            for part, mass in parts:
                merged = merged.float().lerp_(part.float(), (mass - total).sigmoid_())
                total = total.logaddexp(mass)
            _grouped(output[rows], heads).copy_(merged)
            _grouped(lse[rows], heads).copy_(total)
        return output, lse

    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, output, lse = saved
        d_query, d_key, d_value = (torch.zeros_like(t, dtype=torch.float32) for t in saved[:3])
        for rows, blocks in self._plan(scoring.window, query.dtype):
            wholes = query, grad, output, lse, d_query
            own, *results, d_own = (_grouped(whole[rows], key.shape[1]) for whole in wholes)
            for block in blocks:
                inputs = own, *_gather(block, own, key, value)
                part, *parts = _backward(inputs, results, block.bias, scoring)
                d_own += part
                for total, each in zip((d_key, d_value), parts, strict=True):
                    total.index_add_(0, block.keys, each.transpose(1, 2).sum(0, dtype=total.dtype))
        return d_query, d_key, d_value

    def _plan(self, window: int | None, dtype: torch.dtype) -> list[tuple[slice, list[_Block]]]:
        if window not in self._planned:
            tiles, end = [], 0
            for pieces in self._pieces:
                rows = slice(end, end := end + sum(piece.queries for piece in pieces))
                tiles.append((rows, self._blocks(pieces, window or NO_WINDOW, dtype)))
            self._planned[window] = tiles
        return self._planned[window]

    def _blocks(self, pieces: list[Run], window: int, dtype: torch.dtype) -> list[_Block]:
        paths, sizes = [piece.path for piece in pieces], self._sizes
        firsts = [len(path) - count for path, count in pieces]
        # All queries see the positions from `low` up to `high`. Too few are not worth a call.
        low = max(max(map(len, paths)) - window, 0)
        high = min(*firsts, *(_common(paths[0], path) for path in paths))
        if high - low < 2 * sizes.tile_queries:
            low = high = 0
        seen = [
            np.r_[max(first - window + 1, 0) : low, max(first - window + 1, high) : len(path)]
            for first, path in zip(firsts, paths, strict=True)
        ]
        keys = np.unique(np.concatenate([p[at] for p, at in zip(paths, seen, strict=True)]))
        positions = np.full((len(pieces), len(keys)), NO_WINDOW, np.int32)
        for row, path, at in zip(positions, paths, seen, strict=True):
            row[np.searchsorted(keys, path[at])] = at
        queries = [(n, at) for n, path in enumerate(paths) for at in range(firsts[n], len(path))]
        piece, at = upload(queries, self._device).T
        distance = at[:, None] - upload(positions, self._device)[piece]
        bias = torch.zeros_like(distance, dtype=dtype)
        bias.masked_fill_((distance < 0) | (distance >= window), -torch.inf)
        unmasked = upload(paths[0][low:high], self._device, torch.int64)
        parts = unmasked.split(sizes.tile_keys) if high else ()
        masked = _Block(upload(keys, self._device, torch.int64), bias)
        return [masked, *(_Block(part, None) for part in parts)]


def _tiles(runs: Sequence[Run], limit: int) -> Iterator[list[Run]]:
    """Cut long runs, and join short ones while few keys lie on only some of their paths."""
    pieces: list[Run] = []
    for path, count in runs:
        for start in range(len(path) - count, len(path), limit):
            piece = Run(path[: start + limit], min(limit, len(path) - start))
            if pieces and not _may_join([*pieces, piece], limit):
                yield pieces
                pieces = []
            pieces.append(piece)
    if pieces:
        yield pieces


def _may_join(pieces: list[Run], limit: int) -> bool:
    if sum(piece.queries for piece in pieces) > limit:
        return False
    common = _common(pieces[0].path, pieces[-1].path)
    return sum(max(len(piece.path) - common, 0) for piece in pieces) <= 2 * limit


def _common(first: KeyPath, second: KeyPath) -> int:
    """Paths of a tree never meet again once they have parted."""
    return int(np.count_nonzero(first[: len(second)] == second[: len(first)]))


def _grouped(states: Tensor, key_heads: int) -> Tensor:
    """A view, [heads of a group, key heads, tokens, size], over which keys are broadcast."""
    return states.unflatten(1, (key_heads, -1)).permute(2, 1, 0, 3)


def _gather(block: _Block, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    key, value = (each.index_select(0, block.keys).transpose(0, 1) for each in (key, value))
    return key.expand(len(query), -1, -1, -1), value.expand(len(query), -1, -1, -1)


def _scores(query: Tensor, key: Tensor, scoring: Scoring) -> Tensor:
    scores = (query.float() @ key.float().mT).mul_(scoring.scale)
    return scores.div_(cap).tanh_().mul_(cap) if (cap := scoring.softcap) else scores


def _forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    if query.is_cpu and not scoring.softcap:
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, attn_mask=bias, scale=scoring.scale
        )
        return output, lse[..., None]
    scores = _scores(query, key, scoring)
    lse = (scores if bias is None else scores.add_(bias)).logsumexp(-1, keepdim=True)
    return scores.sub_(lse).exp_() @ value.float(), lse


def _backward(
    inputs: Sequence[Tensor], results: Sequence[Tensor], bias: Tensor | None, scoring: Scoring
) -> tuple[Tensor, ...]:
    """One block's part. The output and log-sum-exp are those over all of the tile's blocks."""
    grad, output, lse = results
    if grad.is_cpu and not scoring.softcap:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, *inputs, output, lse[..., 0], 0.0, False, attn_mask=bias, scale=scoring.scale
        )
    query, key, value, grad = (each.float() for each in (*inputs, grad))
    scores = _scores(query, key, scoring)
    probs = (scores - lse if bias is None else (scores + bias).sub_(lse)).exp_()
    d_scores = (grad @ value.mT).sub_((grad * output).sum(-1, keepdim=True)).mul_(probs)
    if scoring.softcap:
        d_scores *= scores.div_(scoring.softcap).square_().neg_().add_(1)
    d_scores *= scoring.scale
    return d_scores @ key, d_scores.mT @ query, probs.mT @ grad


class GatheredDecode(DecodePlan):
    """Copies the keys of a few rows at a time, as torch has no kernel for one-token slots."""

    def __init__(self, rows: DecodeRows, size: int, layers: Sequence[LayerShape]) -> None:
        order = np.argsort(-rows.positions, kind="stable")
        self.arrays = [np.stack([order, rows.table_rows[order], rows.positions[order]])]
        self._lengths: list[int] = (rows.positions[order] + 1).tolist()

    def __call__(
        self,
        table: Tensor,
        arrays: Sequence[Tensor],
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scoring: Scoring,
        sinks: Tensor | None = None,
    ) -> Tensor:
        output, start = torch.empty_like(query), 0
        while start < len(query):
            width = min(self._lengths[start], scoring.window or NO_WINDOW)
            count = max(_GATHERED // (width * keys[0].numel()), 1)
            order, rows, positions = arrays[0][:, start : start + count]
            at = positions[:, None] - torch.arange(width, device=table.device)
            # Padding is a real key: a masked NaN from unwritten memory would still spread.
            slots, visible = table[rows[:, None], at.clamp(min=0)], (at >= 0)[:, None, None]
            key, value = (states[slots].transpose(1, 2) for states in (keys, values))
            own = query[order].unflatten(1, (keys.shape[1], -1))  # a group reads its keys once
            if scoring.softcap or sinks is not None:
                scores = _scores(own, key, scoring).masked_fill_(~visible, -torch.inf)
                lse = scores.logsumexp(-1, keepdim=True)
                lse = lse if sinks is None else lse.logaddexp(sinks.view_as(lse[0]))
                own = scores.sub_(lse).exp_().to(value.dtype) @ value
            else:
                own = F.scaled_dot_product_attention(own, key, value, visible, scale=scoring.scale)
            output[order] = own.flatten(1, 2)
            start += count
        return output
