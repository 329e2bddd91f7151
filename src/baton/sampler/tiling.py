"""Lay out one decoding pass: siblings share a tile, which reads their prompt once."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.device.sizes import Tuning
from baton.model.attention import KeyPath, Tiles, aligned
from baton.sampler.engine import Job

_SHARED, _PADDING = -1, -2
_MAX_TILE_ROWS = 16

Tile = list[Job]


class Call(NamedTuple):
    """The tiles of one attention call, and the shape that they are padded to."""

    tiles: list[Tile]
    shape: tuple[int, int, int]  # tiles, rows a tile, keys a tile


def sibling_tiles(paths: Mapping[Job, KeyPath], sizes: Tuning) -> list[Tile]:
    groups: dict[int, Tile] = defaultdict(list)
    for job, path in paths.items():
        groups[path[job.stem - 1]].append(job)
    tiles = []
    for group in groups.values():
        # Each row also attends, in vain, to its siblings' tokens. With n rows, a prompt of P and
        # responses of t, a row costs (P / n + t) * (key_read_cost + n), which is least at this n.
        prompt, own = group[0].stem, max(job.branch for job in group)
        best = min(math.sqrt(sizes.key_read_cost * prompt / own), _MAX_TILE_ROWS)
        tiles += _split(group, math.ceil(len(group) / max(round(len(group) / max(best, 1)), 1)))
    return tiles


def tight_calls(tiles: list[Tile], sizes: Tuning) -> list[Call]:
    """Like tiles together, with no row of padding."""
    batches: list[list[Tile]] = []
    width = 0
    for tile in sorted(tiles, key=lambda tile: (len(tile), _keys(tile)), reverse=True):
        if (
            not batches
            or len(tile) != len(batches[-1][0])
            or 2 * _keys(tile) < width
            or (len(batches[-1]) + 1) * width > sizes.tile_keys
        ):
            batches.append([])
            width = _keys(tile)
        batches[-1].append(tile)
    return [Call(b, (len(b), len(b[0]), aligned(_keys(b[0])))) for b in batches]


def padded_call(tiles: list[Tile], sizes: Tuning) -> Call | None:
    """All tiles in one of a few shapes, so that a recorded pass serves many. None if too large."""
    rows = _power_of_two(math.ceil(sum(map(len, tiles)) / len(tiles)))
    tiles = [part for tile in tiles for part in _split(tile, rows)]
    count, width = _power_of_two(len(tiles)), _power_of_two(max(256, *map(_keys, tiles)))
    return Call(tiles, (count, rows, width)) if count * width <= sizes.tile_keys else None


def describe(
    call: Call, paths: Mapping[Job, KeyPath], spare_slot: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's token, position and slot; and each key's slot, position and owning row."""
    count, rows, width = call.shape
    queries, keys = np.zeros((3, count, rows), np.int64), np.zeros((3, count, width), np.int64)
    # Padding writes to the spare slot, and reads one that holds real numbers.
    queries[2] = spare_slot
    keys[0], keys[2], keys[2, :, 0] = paths[call.tiles[0][0]][0], _PADDING, _SHARED
    for index, tile in enumerate(call.tiles):
        prompt = tile[0].stem
        spans = [(_SHARED, paths[tile[0]], 0, prompt)]
        for row, job in enumerate(tile):
            end = prompt + job.branch
            queries[:, index, row] = job.tokens[-1], end - 1, paths[job][end - 1]
            spans.append((row, paths[job], prompt, end))
        column = 0
        for owner, path, start, end in spans:
            columns = slice(column, column := column + end - start)
            keys[0, index, columns], keys[2, index, columns] = path[start:end], owner
            keys[1, index, columns] = np.arange(start, end)
    return queries, keys


def to_tiles(queries: Tensor, keys: Tensor) -> Tiles:
    """From what `describe` gave, on the device."""
    owners = keys[2, :, None, :]
    rows = torch.arange(queries.shape[2], device=queries.device)[:, None]
    return Tiles(keys[0], keys[1], queries[1], (owners == _SHARED) | (owners == rows))


def _split(jobs: Tile, rows: int) -> list[Tile]:
    return [jobs[start : start + rows] for start in range(0, len(jobs), rows)]


def _keys(tile: Tile) -> int:
    return tile[0].stem + sum(job.branch for job in tile)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
