"""The fast engine: all running responses advance in one forward pass over a shared KV cache."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.errors import ConfigError
from baton.model import Policy
from baton.model.attention import Layout, Path, Tiles, aligned, tile_runs
from baton.records import TokenIds
from baton.sampler.cache import KVCache
from baton.sampler.engine import Job

_SHARED, _PADDING = -1, -2
_MAX_TILE_ROWS = 16


class BatchedEngine:
    def __init__(self, policy: Policy, cache_bytes: int) -> None:
        self._policy = policy
        self._cache = KVCache(cache_bytes // policy.cost.cache)
        self._paths: dict[Job, Path] = {}
        self._unfilled: dict[Job, int] = {}  # newly admitted, with the length of its known prefix
        # The last hidden state of each running prompt, for late siblings to start from.
        self._starts: dict[TokenIds, Tensor] = {}

    def admit(self, job: Job) -> bool:
        if len(self._paths) >= self._policy.tuning.decode_rows:
            return False
        prompt, extra = job.request.prompt_ids, job.request.max_tokens - 1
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
            self._paths[job], self._unfilled[job] = reserved
        return reserved is not None

    def advance(self) -> tuple[list[Job], Tensor]:
        jobs, hidden = self._fill() if self._unfilled else self._decode()
        return jobs, self._policy.head.logits(hidden)

    def release(self, job: Job) -> None:
        self._cache.release(self._paths.pop(job), len(job.request.prompt_ids))

    def _fill(self) -> tuple[list[Job], Tensor]:
        """Put the new prompts' unknown tokens through the model, in passes of bounded size."""
        unfilled, self._unfilled = self._unfilled, {}
        running = {job.request.prompt_ids for job in self._paths}
        self._starts = {ids: state for ids, state in self._starts.items() if ids in running}
        limit = self._policy.tuning.micro_batch_tokens
        passes: list[list[tuple[Job, int, int]]] = []
        room, covered = 0, set(self._starts)
        for job, start in unfilled.items():
            length = len(job.request.prompt_ids)
            if job.request.prompt_ids not in covered:
                covered.add(job.request.prompt_ids)
                start = min(start, length - 1)  # the cache has no hidden state to predict from
            while start < length:
                if not room:
                    passes.append([])
                    room = limit
                end = min(length, start + room)
                passes[-1].append((job, start, end))
                start, room = end, room - (end - start)
        for spans in passes:
            self._fill_spans(spans)
        starts = [self._starts[job.request.prompt_ids] for job in unfilled]
        return list(unfilled), torch.stack(starts)

    def _fill_spans(self, spans: list[tuple[Job, int, int]]) -> None:
        runs = [(self._paths[job][:end], end - start) for job, start, end in spans]
        hidden = self._forward(
            [token for job, start, end in spans for token in job.request.prompt_ids[start:end]],
            [position for _, start, end in spans for position in range(start, end)],
            [slot for path, count in runs for slot in path[-count:].tolist()],
            tile_runs(runs, self._policy.device),
        )
        row = 0
        for job, start, end in spans:
            row += end - start
            if end == len(job.request.prompt_ids):
                self._starts[job.request.prompt_ids] = hidden[row - 1].clone()

    def _decode(self) -> tuple[list[Job], Tensor]:
        batches = list(self._tile_batches())
        jobs = [job for batch in batches for tile in batch for job in tile]
        positions = [_length(job) - 1 for job in jobs]
        return jobs, self._forward(
            [job.tokens[-1] for job in jobs],
            positions,
            [int(self._paths[job][at]) for job, at in zip(jobs, positions, strict=True)],
            [self._tiles(batch) for batch in batches],
        )

    def _tile_batches(self) -> Iterator[list[list[Job]]]:
        """Put siblings in one tile, which reads their prompt once, and like tiles in one call."""
        sizes = self._policy.tuning
        groups: dict[int, list[Job]] = defaultdict(list)
        for job, path in self._paths.items():
            groups[path[len(job.request.prompt_ids) - 1]].append(job)
        tiles = []
        for group in groups.values():
            # Each row also attends, in vain, to its siblings' tokens. With n rows, a prompt of P
            # and responses of t, a row costs (P / n + t) * (key_read_cost + n), least at this n.
            prompt, own = len(group[0].request.prompt_ids), len(group[0].tokens)
            best = min(math.sqrt(sizes.key_read_cost * prompt / own), _MAX_TILE_ROWS)
            rows = math.ceil(len(group) / max(round(len(group) / max(best, 1)), 1))
            tiles += [group[start : start + rows] for start in range(0, len(group), rows)]
        batch: list[list[Job]] = []
        width = 0
        for tile in sorted(tiles, key=lambda tile: (len(tile), _keys(tile)), reverse=True):
            if batch and (
                len(tile) != len(batch[0])
                or 2 * _keys(tile) < width
                or (len(batch) + 1) * width > sizes.tile_keys
            ):
                yield batch
                batch = []
            width = width if batch else _keys(tile)
            batch.append(tile)
        yield batch

    def _tiles(self, batch: list[list[Job]]) -> Tiles:
        keys, positions, owners = np.zeros((3, len(batch), aligned(_keys(batch[0]))), np.int64)
        for row, tile in enumerate(batch):
            prompt, first = len(tile[0].request.prompt_ids), self._paths[tile[0]]
            keys[row], owners[row] = first[0], _PADDING  # a slot that holds real numbers
            spans = [(_SHARED, first, 0, prompt)]
            spans += [(i, self._paths[job], prompt, _length(job)) for i, job in enumerate(tile)]
            column = 0
            for owner, path, start, end in spans:
                columns = slice(column, column := column + end - start)
                keys[row, columns], owners[row, columns] = path[start:end], owner
                positions[row, columns] = np.arange(start, end)
        to_device = partial(torch.as_tensor, device=self._policy.device)
        owner_of = to_device(owners)[:, None, :]
        visible = (owner_of == _SHARED) | (owner_of == to_device(range(len(batch[0])))[:, None])
        queries = [[_length(job) - 1 for job in tile] for tile in batch]
        return Tiles(to_device(keys), to_device(positions), to_device(queries), visible)

    def _forward(
        self, tokens: list[int], positions: list[int], slots: list[int], tiles: list[Tiles]
    ) -> Tensor:
        rows = torch.tensor([tokens, positions, slots], device=self._policy.device)
        layout = Layout(tiles, partial(self._cache.write, rows[2]))
        return self._policy.hidden(rows[0], rows[1], layout)


def _length(job: Job) -> int:
    return len(job.request.prompt_ids) + len(job.tokens)


def _keys(tile: list[Job]) -> int:
    return len(tile[0].request.prompt_ids) + sum(len(job.tokens) for job in tile)
