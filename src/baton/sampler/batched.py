"""The fast engine: all running responses advance in one forward pass over a shared KV cache."""

import math
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from baton.device.graphs import Replayer
from baton.device.hardware import free_bytes
from baton.errors import ConfigError
from baton.model import Policy
from baton.model.attention import Layout, Path, Tiles, tile_runs
from baton.records import TokenIds
from baton.sampler.cache import KVCache
from baton.sampler.engine import Job
from baton.sampler.fused import Forward, FusedForward, can_fuse
from baton.sampler.tiling import describe, padded_call, sibling_tiles, tight_calls, to_tiles


class BatchedEngine:
    def __init__(self, policy: Policy, cache_bytes: int, weights_move: bool) -> None:
        self._policy, self._cache_bytes = policy, cache_bytes
        self._keeps_recordings = policy.tuning.replays_decoding and not weights_move
        self._cache = KVCache(0)
        self._replayer = Replayer(policy.device)
        self._forward_type = FusedForward if can_fuse(policy) else Forward
        self._model: Forward | None = None
        self._paths: dict[Job, Path] = {}
        self._unfilled: dict[Job, int] = {}  # newly admitted, with the length of its known prefix
        # The last hidden state of each running prompt, for late siblings to start from.
        self._starts: dict[TokenIds, Tensor] = {}

    @cached_property
    def _slots(self) -> int:
        """Sized at the first request, when all else is loaded, and then the same for the run."""
        room = int(free_bytes(self._policy.device) * self._policy.tuning.memory_share)
        return min(self._cache_bytes, room) // self._policy.cost.cache

    def admit(self, job: Job) -> bool:
        if len(self._paths) >= self._policy.tuning.decode_rows:
            return False
        if not self._cache.slots:
            self._cache = KVCache(self._slots)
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
        self._model = self._model or self._forward_type(self._policy)
        jobs, hidden = self._fill() if self._unfilled else self._decode()
        return jobs, self._model.logits(hidden)

    def release(self, job: Job) -> None:
        self._cache.release(self._paths.pop(job), len(job.request.prompt_ids))

    def reset(self) -> None:
        self._paths, self._unfilled, self._starts, self._model = {}, {}, {}, None
        # Recorded passes point into the cache, so a small one is worth keeping for their sake.
        size, device = self._cache.slots * self._policy.cost.cache, self._policy.device
        if self._keeps_recordings and size < free_bytes(device) / 20:
            self._cache.clear()
        else:
            self._replayer.clear()
            self._cache = KVCache(0)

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
        rows = [
            [token for job, start, end in spans for token in job.request.prompt_ids[start:end]],
            [position for _, start, end in spans for position in range(start, end)],
            [slot for path, count in runs for slot in path[-count:].tolist()],
        ]
        device = self._policy.device
        hidden = self._forward(torch.tensor(rows, device=device), tile_runs(runs, device))
        row = 0
        for job, start, end in spans:
            row += end - start
            if end == len(job.request.prompt_ids):
                self._starts[job.request.prompt_ids] = hidden[row - 1].clone()

    def _decode(self) -> tuple[list[Job], Tensor]:
        sizes, device = self._policy.tuning, self._policy.device
        tiles = sibling_tiles(self._paths, sizes)
        replays = sizes.replays_decoding and not self._replayer.failed
        padded = padded_call(tiles, sizes) if replays else None
        calls = [padded] if padded else tight_calls(tiles, sizes)
        arrays = [
            torch.from_numpy(array)
            for call in calls
            for array in describe(call, self._paths, self._cache.spare_slot)
        ]
        jobs = [job for call in calls for tile in call.tiles for job in tile]
        if not padded:
            return jobs, self._decode_pass(*(array.to(device) for array in arrays))
        real = np.flatnonzero(arrays[0][2].numpy() != self._cache.spare_slot)
        rows = torch.as_tensor(real, device=device)
        return jobs, self._replayer(self._decode_pass, *arrays).index_select(0, rows)

    def _decode_pass(self, *arrays: Tensor) -> Tensor:
        queries, keys = arrays[::2], arrays[1::2]
        rows = torch.cat([part.flatten(1) for part in queries], dim=1)
        return self._forward(rows, list(map(to_tiles, queries, keys)))

    def _forward(self, rows: Tensor, tiles: list[Tiles]) -> Tensor:
        """`rows` holds the tokens, their positions and their slots."""
        layout = Layout(tiles, partial(self._cache.write, rows[2]))
        assert self._model is not None
        return self._model.hidden(rows[0], rows[1], layout)
