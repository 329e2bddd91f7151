"""The fast engine: all running responses advance in one forward pass over a shared KV cache."""

import math
from functools import cached_property

import torch
from torch import Tensor

from baton.device.hardware import free_bytes
from baton.errors import ConfigError
from baton.model import Policy
from baton.model.attention import KeyPath
from baton.records import TokenIds
from baton.sampler.cache import KVCache
from baton.sampler.drafts import Drafter
from baton.sampler.engine import Job, last_token
from baton.sampler.fused import fuse
from baton.sampler.tiled import TiledForward


class BatchedEngine:
    def __init__(self, policy: Policy, cache_bytes: int, weights_move: bool) -> None:
        self._policy, self._cache_bytes = policy, cache_bytes
        self._cache = KVCache(0)
        self._model = fuse(policy) or TiledForward(policy, weights_move)
        self._paths: dict[Job, KeyPath] = {}
        self._drafter = Drafter()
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
        jobs, hidden = self._fill() if self._unfilled else self._decode()
        return jobs, self._model.logits(hidden)

    def routes(self, job: Job) -> bytes:
        passed = len(job.request.prompt_ids) + len(job.tokens) - 1
        return self._cache.routes(self._paths[job][:passed])

    def release(self, job: Job) -> None:
        kept = job.tokens[:-1] if job.request.may_continue else []
        self._cache.release(self._paths.pop(job), len(job.request.prompt_ids), kept)
        if self._policy.tuning.draft_rows:
            self._drafter.end(job, self._paths)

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

    def _fill(self) -> tuple[list[Job], Tensor]:
        """Put the new prompts' unknown tokens through the model, in passes of bounded size.

        The running responses advance in the last pass, as a small one costs what a step of theirs
        does, and episodes come back from their tools one by one.
        """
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
        decoded: dict[Job, Tensor] = {}
        running_paths = {job: path for job, path in self._paths.items() if job not in unfilled}
        for spans in passes:
            decoded = self._fill_spans(spans, running_paths if spans is passes[-1] else {})
        states = {job: self._starts[job.request.prompt_ids] for job in unfilled} | decoded
        return list(states), torch.stack(list(states.values()))

    def _fill_spans(
        self, spans: list[tuple[Job, int, int]], running: dict[Job, KeyPath]
    ) -> dict[Job, Tensor]:
        runs = [(job.request.prompt_ids[a:b], self._paths[job][:b]) for job, a, b in spans]
        jobs, hidden = self._model.hidden(self._cache, runs, running)
        row = 0
        for job, start, end in spans:
            row += end - start
            if end == len(job.request.prompt_ids):
                self._starts[job.request.prompt_ids] = hidden[row - 1].clone()
        return dict(zip(jobs, hidden[row:], strict=True))

    def _decode(self) -> tuple[list[Job], Tensor]:
        self._drafter.propose(self._paths, self._policy.tuning.draft_rows)
        if not any(job.draft for job in self._paths):
            return self._model.hidden(self._cache, [], self._paths)
        runs = [last_token(job, path) for job, path in self._paths.items()]
        return list(self._paths), self._model.hidden(self._cache, runs, {})[1]
