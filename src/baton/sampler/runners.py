"""The native sampler's runner for the fast path, over a KV cache that all sequences share.

A runner `admit`s sequences while it has room, `advance`s them by one forward pass, and `release`s
each that has ended. If they cannot `grow` for that pass, it must `pause` one, which is admitted
again later. `reset` forgets them all, and all that the present weights have computed.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.attention.recurrent.interface import FIRST_SLOT
from baton.device.hardware import free_bytes
from baton.errors import ConfigError
from baton.model import Policy
from baton.model.architectures import architecture_of
from baton.model.cost import ADMISSION_STATES
from baton.model.pass_images import position_shift
from baton.records import Request
from baton.sampler.cpu import fuse
from baton.sampler.drafts import Drafter
from baton.sampler.forward import PagedForward
from baton.sampler.kv_cache import Allocation, KVCache, Row, SequenceState, Span
from baton.sampler.radix_tree import Node

# Some sequences, and float32 logits [rows, vocab] for their next tokens. A sequence has a further
# row for each token of its draft: the logits that would follow it.
Advance = tuple[list[SequenceState], Tensor]


class PagedRunner:
    """Advances all running sequences in one forward pass over a shared KV cache."""

    def __init__(self, policy: Policy, cache_bytes: int, weights_move: bool) -> None:
        self._policy, self._cache_bytes = policy, cache_bytes
        self.runs_ahead = policy.tuning.runs_ahead
        # A recurrent state cannot take a wrong guess back.
        self._draft_rows = 0 if self.runs_ahead or policy.cost.state else policy.tuning.draft_rows
        self._cache = KVCache(0, 0)
        self._model = fuse(policy) or PagedForward(policy, weights_move)
        self._running: dict[SequenceState, Allocation] = {}
        # Of those, the newly admitted, with their contexts and how much of each is cached.
        self._unfilled: dict[SequenceState, tuple[np.ndarray, int]] = {}
        self._is_full = False  # since the last release
        self._drafter = Drafter()
        config = policy.model.config.get_text_config(decoder=True)
        self._images_see_ahead = any(architecture_of(config).image_attention(config))

    @cached_property
    def _bytes(self) -> int:
        """The cache's size. Set at the first request, when all else is loaded, and then kept."""
        room = int(free_bytes(self._policy.device) * self._policy.tuning.memory_share)
        return min(self._cache_bytes, room)

    def _new_cache(self, request: Request, most: int) -> KVCache:
        """A hybrid's is divided between tokens and states as suits requests like this one."""
        cost, rows, states = self._policy.cost, self._policy.tuning.decode_rows, 0
        if cost.state:
            each = cost.state + (request.max_tokens + len(request.prompt_ids) // 8) * cost.cache
            states = max(self._bytes // each, self._bytes // 4 // cost.state)
            if not request.may_continue:  # an episode also needs one while it waits
                states = min(states, 2 * rows)
            states = max(
                min(states, (self._bytes - cost.least_cache(most)) // cost.state), ADMISSION_STATES
            )
        size = self._bytes - (FIRST_SLOT + states) * cost.state
        return KVCache(size // cost.cache, rows, states)

    def admit(self, seq: SequenceState) -> bool:
        most = len(seq.request.prompt_ids) + seq.request.max_tokens - 1
        cost = self._policy.cost
        if (needed := cost.least_cache(most)) > self._bytes:
            holds = max(self._bytes - cost.least_cache(0), 0) // cost.cache
            raise ConfigError(
                f"The KV cache holds {holds} tokens, but one prompt with its response needs "
                f"{most}. That takes {math.ceil(needed / 2**20)} MiB, both free and within "
                "rollout.cache_mb. Free memory, or lower rollout.max_response_tokens."
            )
        if self._is_full or (most > self._cache.slots and self._running):
            return False
        if most > self._cache.slots:
            self._model.reset()
            self._cache = self._new_cache(seq.request, most)
        context = seq.context()
        if allocated := self._cache.allocate(context, max(seq.stem, 1), most):
            self._running[seq], self._unfilled[seq] = allocated[0], (context, allocated[1])
            allocated[0].shift = position_shift(self._policy.encoder, seq.request.images)
        self._is_full = allocated is None
        return not self._is_full

    def grow(self) -> bool:
        """Whether all running sequences have the slots for one more pass, or could take them."""
        drafted = max(self._draft_rows - len(self._running), 0)
        return all(
            self._cache.grow(own, len(seq.request.prompt_ids) + seq.drawn + drafted)
            for seq, own in self._running.items()
        )

    def pause(self) -> SequenceState:
        """Take out the shortest response, of which the least may have to be computed again."""
        seq = min(reversed(self._running), key=lambda s: s.request.sampled + len(s.tokens))
        seq.routes = self.routes(seq) if seq.request.wants_routes else b""
        self.release(seq, is_paused=True)
        return seq

    def advance(self, queued: Tensor | None) -> Advance | None:
        """`queued` has the tokens that the host has not read. None if only those are missing."""
        unfilled, self._unfilled = self._unfilled, {}
        running = self._running
        seqs = [s for s in running if s.drawn < s.request.max_tokens and s not in unfilled]
        fills = self._fills(unfilled)
        states = self._cache.recurrent
        if not states and all(len(s.tokens) == 1 and s.tokens[0] >= 0 for _, s in fills.values()):
            # A response that goes on from the cache needs no other pass than a recorded one.
            seqs += [seq for seq, _ in fills.values()]
            fills = {}
        if not unfilled and (spare := self._draft_rows - len(seqs)) > 0:
            self._drafter.propose({seq: running[seq].group for seq in seqs}, spare)
        seqs.sort(key=lambda seq: running[seq].group)
        rows = [row for seq in seqs for row in _rows(seq, running[seq])]
        parts = [self._passes(fills, rows, queued)] if fills or rows else []
        if not unfilled:
            return (seqs, self._model.logits(parts[0])) if parts else None
        if states:
            states.start([(running[seq].state, running[seq].node) for seq in unfilled])
            self._is_full = False  # what was reserved for them can give way now
        for number, seq in enumerate(seqs):
            if seq in unfilled:
                running[seq].node.hidden = parts[0][number].clone()
                del unfilled[seq]
        hidden: Any = [running[seq].node.hidden for seq in unfilled]
        parts += [torch.stack(hidden)] if hidden else []
        return [*seqs, *unfilled], self._model.logits(torch.cat(parts))

    def routes(self, seq: SequenceState) -> bytes:
        if seq not in self._running:
            return seq.routes
        passed = len(seq.request.prompt_ids) + len(seq.tokens) - 1
        routes = self._cache.routes(self._running[seq].path[:passed])
        return seq.routes + routes[len(seq.routes) :]  # as sampled, not as computed again

    def release(self, seq: SequenceState, *, is_paused: bool = False) -> None:
        own, self._is_full = self._running.pop(seq), False
        if self._draft_rows:
            is_last = all(other.group != own.group for other in self._running.values())
            self._drafter.end(seq, own.group, is_last)
        prompt = len(seq.request.prompt_ids)
        # With a pass ahead, a recurrent state has taken in the last token too.
        end = own.passed - prompt if self._cache.recurrent else -1
        passed = seq.tokens[own.node.end - prompt : end]
        self._cache.release(own, passed if is_paused or seq.request.may_continue else ())

    def reset(self) -> None:
        self._running, self._unfilled, self._is_full = {}, {}, False
        self._drafter = Drafter()
        # Recorded passes point into the cache, so a small one is worth keeping for their sake.
        if (
            self._model.keeps_cache
            and self._cache.slots
            and self._bytes < free_bytes(self._policy.device) / 20
        ):
            self._cache.clear()
        else:
            self._model.reset()
            self._cache = KVCache(0, 0)

    def _fills(
        self, unfilled: dict[SequenceState, tuple[np.ndarray, int]]
    ) -> dict[Node, tuple[SequenceState, Span]]:
        """What must pass through the model for each new context to have a state to predict from."""
        fills = {}
        if self._cache.recurrent:
            through = {node: seq for seq in unfilled for node in self._running[seq].node.lineage()}
            for node, start, slots in self._cache.recurrent.fills():
                seq, end = through[node], node.end
                span = Span(unfilled[seq][0][start:end], self._running[seq].path[:end], slots)
                fills[node] = seq, span
            return fills
        for seq, (context, known) in unfilled.items():
            own = self._running[seq]
            if own.node.hidden is None and own.node not in fills:
                span = Span(context[min(known, len(context) - 1) :], own.path[: len(context)])
                fills[own.node] = seq, span
        return fills

    def _passes(
        self, fills: dict[Node, tuple[SequenceState, Span]], rows: list[Row], queued: Tensor | None
    ) -> Tensor:
        """Fill in contexts, in passes of bounded size, and return the states of the rows.

        Those go in the last pass, as a small one costs what a step of theirs does, and episodes
        come back from their tools one by one.
        """
        limit = room = self._policy.tuning.micro_batch_tokens
        passes: list[list[tuple[Span, Node | None]]] = [[]]
        for node, (seq, (tokens, path, slots, _)) in fills.items():
            while len(tokens):
                if room <= 0:
                    passes.append([])
                    room = limit
                count = room
                while self._images_see_ahead and count < len(tokens) and tokens[count] < 0:
                    count += 1
                new, tokens = tokens[:count], tokens[count:]
                span = Span(new, path[: len(path) - len(tokens)], slots, seq.request.images)
                slots = slots[1], slots[1]
                passes[-1].append((span, None if len(tokens) else node))
                room -= len(new)
        for pieces in passes:
            spans, own = [span for span, _ in pieces], rows if pieces is passes[-1] else []
            hidden = self._model.hidden(self._cache, spans, own, queued)
            for span, ended in pieces:
                if ended:
                    ended.hidden = hidden[len(span.tokens) - 1].clone()
                hidden = hidden[len(span.tokens) :]
        return hidden


def _rows(seq: SequenceState, own: Allocation) -> list[Row]:
    """The last token and its draft. The right token replaces what a wrong guess has cached."""
    prompt = seq.request.prompt_ids
    own.passed = len(prompt) + seq.drawn
    last = Row(own, len(prompt) + seq.drawn - 1, (seq.tokens or prompt)[-1], seq.queued_row)
    return [last, *(Row(own, at, token) for at, token in enumerate(seq.draft, last.position + 1))]
