"""The model runners of the native sampler: batched over a shared KV cache, or one at a time.

A runner `admit`s sequences while it has room, `advance`s them by one forward pass, and `release`s
each that has ended. `reset` forgets them all, and all that the present weights have computed.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.device.hardware import Tuning, free_bytes
from baton.device.kernels import CudaGraphRunner, attention_kernels
from baton.device.memory import upload
from baton.errors import ConfigError
from baton.model import Policy
from baton.model.architectures import INEXACT_CACHES
from baton.model.attention import AttentionMetadata, KeyPath, Tiles, aligned, tile_runs
from baton.records import TokenIds
from baton.sampler.cpu import Drafter, fuse
from baton.sampler.kv_cache import KVCache, SequenceState, Span, last_token

logger = logging.getLogger(__name__)

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_SHARED, _PADDING = -1, -2
_MAX_TILE_ROWS = 16
Tile = list[SequenceState]  # siblings that share an attention tile, which reads their prompt once


class BatchedRunner:
    """Advances all running sequences in one forward pass over a shared KV cache."""

    def __init__(self, policy: Policy, cache_bytes: int, weights_move: bool) -> None:
        self._policy, self._cache_bytes = policy, cache_bytes
        self._cache = KVCache(0)
        self._model = fuse(policy) or TiledForward(policy, weights_move)
        self._paths: dict[SequenceState, KeyPath] = {}
        self._drafter = Drafter()
        self._unfilled: dict[
            SequenceState, int
        ] = {}  # newly admitted, with the length of its known prefix
        # The last hidden state of each running prompt, for late siblings to start from.
        self._starts: dict[TokenIds, Tensor] = {}

    @cached_property
    def _slots(self) -> int:
        """The cache's size. Set at the first request, when all else is loaded, and then kept."""
        room = int(free_bytes(self._policy.device) * self._policy.tuning.memory_share)
        return min(self._cache_bytes, room) // self._policy.cost.cache

    def admit(self, seq: SequenceState) -> bool:
        if len(self._paths) >= self._policy.tuning.decode_rows:
            return False
        if not self._cache.slots:
            self._cache = KVCache(self._slots)
        prompt, extra = seq.request.prompt_ids, seq.request.max_tokens - 1
        if len(prompt) + extra > self._cache.slots:
            needed = math.ceil((len(prompt) + extra) * self._policy.cost.cache / 2**20)
            raise ConfigError(
                f"The KV cache holds {self._cache.slots} tokens, but one prompt with its response "
                f"needs {len(prompt) + extra}. That takes {needed} MiB, both free and within "
                "rollout.cache_mb. Free memory, or lower rollout.max_response_tokens."
            )
        # Room for the whole response is set aside now, so no response is ever computed twice.
        reserved = self._cache.reserve(prompt, extra)
        if reserved:
            self._paths[seq], self._unfilled[seq] = reserved
        return reserved is not None

    def advance(self) -> tuple[list[SequenceState], Tensor]:
        """Some sequences, and float32 logits [rows, vocab] for their next tokens.

        A sequence has a further row for each token of its draft: the logits that would follow it.
        """
        seqs, hidden = self._fill() if self._unfilled else self._decode()
        return seqs, self._model.logits(hidden)

    def routes(self, seq: SequenceState) -> bytes:
        passed = len(seq.request.prompt_ids) + len(seq.tokens) - 1
        return self._cache.routes(self._paths[seq][:passed])

    def release(self, seq: SequenceState) -> None:
        kept = seq.tokens[:-1] if seq.request.may_continue else []
        self._cache.release(self._paths.pop(seq), len(seq.request.prompt_ids), kept)
        if self._policy.tuning.draft_rows:
            self._drafter.end(seq, self._paths)

    def reset(self) -> None:
        self._paths, self._unfilled, self._starts = {}, {}, {}
        self._drafter = Drafter()
        # Recorded passes point into the cache, so a small one is worth keeping for their sake.
        size, device = self._cache.slots * self._policy.cost.cache, self._policy.device
        if self._model.keeps_cache and size < free_bytes(device) / 20:
            self._cache.clear()
        else:
            self._model.reset()
            self._cache = KVCache(0)

    def _fill(self) -> tuple[list[SequenceState], Tensor]:
        """Put the new prompts' unknown tokens through the model, in passes of bounded size.

        The running responses advance in the last pass, as a small one costs what a step of theirs
        does, and episodes come back from their tools one by one.
        """
        unfilled, self._unfilled = self._unfilled, {}
        running = {seq.request.prompt_ids for seq in self._paths}
        self._starts = {ids: state for ids, state in self._starts.items() if ids in running}
        limit = self._policy.tuning.micro_batch_tokens
        passes: list[list[tuple[SequenceState, int, int]]] = []
        room, covered = 0, set(self._starts)
        for seq, start in unfilled.items():
            length = len(seq.request.prompt_ids)
            if seq.request.prompt_ids not in covered:
                covered.add(seq.request.prompt_ids)
                start = min(start, length - 1)  # the cache has no hidden state to predict from
            while start < length:
                if not room:
                    passes.append([])
                    room = limit
                end = min(length, start + room)
                passes[-1].append((seq, start, end))
                start, room = end, room - (end - start)
        decoded: dict[SequenceState, Tensor] = {}
        running_paths = {seq: path for seq, path in self._paths.items() if seq not in unfilled}
        for spans in passes:
            decoded = self._fill_spans(spans, running_paths if spans is passes[-1] else {})
        states = {seq: self._starts[seq.request.prompt_ids] for seq in unfilled} | decoded
        return list(states), torch.stack(list(states.values()))

    def _fill_spans(
        self, spans: list[tuple[SequenceState, int, int]], running: dict[SequenceState, KeyPath]
    ) -> dict[SequenceState, Tensor]:
        runs = [(seq.request.prompt_ids[a:b], self._paths[seq][:b]) for seq, a, b in spans]
        seqs, hidden = self._model.hidden(self._cache, runs, running)
        row = 0
        for seq, start, end in spans:
            row += end - start
            if end == len(seq.request.prompt_ids):
                self._starts[seq.request.prompt_ids] = hidden[row - 1].clone()
        return dict(zip(seqs, hidden[row:], strict=True))

    def _decode(self) -> tuple[list[SequenceState], Tensor]:
        self._drafter.propose(self._paths, self._policy.tuning.draft_rows)
        if not any(seq.draft for seq in self._paths):
            return self._model.hidden(self._cache, [], self._paths)
        runs = [last_token(seq, path) for seq, path in self._paths.items()]
        return list(self._paths), self._model.hidden(self._cache, runs, {})[1]


class TiledForward:
    """The model's own layers, with attention over tiles of the KV cache."""

    def __init__(self, policy: Policy, weights_move: bool) -> None:
        self._policy, self._graphs = policy, CudaGraphRunner(policy.device)
        self.keeps_cache = policy.tuning.replays_decoding and not weights_move

    def reset(self) -> None:
        self._graphs.clear()

    def hidden(
        self, cache: KVCache, runs: Sequence[Span], running: Mapping[SequenceState, KeyPath]
    ) -> tuple[list[SequenceState], Tensor]:
        sizes, device = self._policy.tuning, self._policy.device
        tiles = _sibling_tiles(running, sizes)
        replays = sizes.replays_decoding and not runs and not self._graphs.failed
        padded = _padded_call(tiles, sizes) if replays else None
        calls = [padded] if padded else _tight_calls(tiles, sizes)
        seqs = [seq for call in calls for tile in call.tiles for seq in tile]
        arrays = [array for call in calls for array in _describe(call, running, cache.spare_slot)]
        if padded:
            real = upload(np.flatnonzero(arrays[0][2] != cache.spare_slot), device)
            decode = partial(self._forward, cache, [], [])
            hidden = self._graphs(decode, *map(torch.from_numpy, arrays))
            return seqs, hidden.index_select(0, real)
        rows = [
            [token for new, _ in runs for token in new],
            [n for new, path in runs for n in range(len(path) - len(new), len(path))],
            [slot for new, path in runs for slot in path[-len(new) :].tolist()],
        ]
        return seqs, self._forward(
            cache,
            [upload(rows, device)] if runs else [],
            tile_runs([(path, len(new)) for new, path in runs], device),
            *(upload(array, device) for array in arrays),
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self._policy.head.logits(hidden)

    def _forward(
        self, cache: KVCache, parts: list[Tensor], tiles: list[Tiles], *described: Tensor
    ) -> Tensor:
        """The last hidden states. Each of `parts` is [3, tokens]: ids, positions and slots."""
        queries, keys, routers = described[::2], described[1::2], self._policy.routers
        rows = torch.cat([*parts, *(part.flatten(1) for part in queries)], dim=1)
        route = routers and partial(cache.write_route, rows[2], routers)
        tiles = [*tiles, *map(_to_tiles, queries, keys)]
        layout = AttentionMetadata(tiles, partial(cache.write, rows[2]), route)
        return self._policy.hidden(rows[0], rows[1], layout)


class _TileBatch(NamedTuple):
    """The tiles of one attention call, and the shape that they are padded to."""

    tiles: list[Tile]
    shape: tuple[int, int, int]  # tiles, rows a tile, keys a tile


def _sibling_tiles(paths: Mapping[SequenceState, KeyPath], sizes: Tuning) -> list[Tile]:
    groups: dict[int, Tile] = defaultdict(list)
    for seq, path in paths.items():
        groups[path[seq.stem - 1]].append(seq)
    tiles = []
    for group in groups.values():
        # Each row also attends, in vain, to its siblings' tokens. With n rows, a prompt of P and
        # responses of t, a row costs (P / n + t) * (key_read_cost + n), which is least at this n.
        prompt, own = group[0].stem, max(seq.branch for seq in group)
        best = min(math.sqrt(sizes.key_read_cost * prompt / own), _MAX_TILE_ROWS)
        tiles += _split(group, math.ceil(len(group) / max(round(len(group) / max(best, 1)), 1)))
    return tiles


def _tight_calls(tiles: list[Tile], sizes: Tuning) -> list[_TileBatch]:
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
    return [_TileBatch(b, (len(b), len(b[0]), aligned(_keys(b[0])))) for b in batches]


def _padded_call(tiles: list[Tile], sizes: Tuning) -> _TileBatch | None:
    """All tiles in one of a few shapes, so that a recorded pass serves many. None if too large."""
    rows = _power_of_two(math.ceil(sum(map(len, tiles)) / len(tiles)))
    tiles = [part for tile in tiles for part in _split(tile, rows)]
    count, width = _power_of_two(len(tiles)), _power_of_two(max(256, *map(_keys, tiles)))
    return _TileBatch(tiles, (count, rows, width)) if count * width <= sizes.tile_keys else None


def _describe(
    call: _TileBatch, paths: Mapping[SequenceState, KeyPath], spare_slot: int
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
        for row, seq in enumerate(tile):
            end = prompt + seq.branch
            queries[:, index, row] = seq.tokens[-1], end - 1, paths[seq][end - 1]
            spans.append((row, paths[seq], prompt, end))
        column = 0
        for owner, path, start, end in spans:
            columns = slice(column, column := column + end - start)
            keys[0, index, columns], keys[2, index, columns] = path[start:end], owner
            keys[1, index, columns] = np.arange(start, end)
    return queries, keys


def _to_tiles(queries: Tensor, keys: Tensor) -> Tiles:
    """The attention tiles for the arrays of `_describe`, once those are on the device."""
    owners = keys[2, :, None, :]
    rows = torch.arange(queries.shape[2], device=queries.device)[:, None]
    return Tiles(keys[0], keys[1], queries[1], (owners == _SHARED) | (owners == rows))


def _split(seqs: Tile, rows: int) -> list[Tile]:
    return [seqs[start : start + rows] for start in range(0, len(seqs), rows)]


def _keys(tile: Tile) -> int:
    return tile[0].stem + sum(seq.branch for seq in tile)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class PlainRunner:
    """Advances one sequence at a time, through transformers' own forward pass."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._use_cache = policy, _cache_is_exact(policy)
        self._seq: SequenceState | None = None
        self._cache: dict[str, Any] = {}

    def admit(self, seq: SequenceState) -> bool:
        if self._seq is None:
            self._seq = seq
        return self._seq is seq

    def advance(self) -> tuple[list[SequenceState], Tensor]:
        assert self._seq is not None
        tokens = (*self._seq.request.prompt_ids, *self._seq.tokens)
        if self._use_cache:
            logits, self._cache = _cached_logits(self._policy, tokens, self._cache)
        else:
            logits = self._policy.plain_logits(tokens)[-1]
        return [self._seq], logits.float()[None]

    def routes(self, seq: SequenceState) -> bytes:
        return b""

    def release(self, seq: SequenceState) -> None:
        self.reset()

    def reset(self) -> None:
        self._seq, self._cache = None, {}


@torch.no_grad()
def _cache_is_exact(policy: Policy) -> bool:
    """Whether decoding with the model's own cache gives the logits of a whole pass."""
    if policy.model.config.model_type in INEXACT_CACHES:
        return False
    tokens = policy.probe(3, 11, 4, 9)
    expected = policy.plain_logits(tokens)
    cache: dict[str, Any] = {}
    try:
        for length in range(3, len(tokens) + 1):
            logits, cache = _cached_logits(policy, tokens[:length], cache)
            if not cache or not policy.agree(logits, expected[length - 1]):
                break
        else:
            return True
    except Exception as error:  # any failure means the same: do without the cache
        logger.debug("The model's cache failed: %r", error)
    logger.info("The model's own cache is not usable, so each token reruns its whole sequence.")
    return False


def _cached_logits(
    policy: Policy, tokens: Sequence[int], cache: dict[str, Any]
) -> tuple[Tensor, dict[str, Any]]:
    ids = torch.tensor([tokens], device=policy.device)
    with attention_kernels():
        output = policy.model(input_ids=ids[:, -1:] if cache else ids, use_cache=True, **cache)
    names = [name for name in _CACHE_NAMES if name in output]  # an old name may linger beside a new
    return output.logits[0, -1], {name: output[name] for name in names[:1]}
