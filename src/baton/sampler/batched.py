"""The native sampler's runner off the fast path: cohorts in the model's own cache."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from baton.device.hardware import free_bytes
from baton.model import Policy
from baton.model.routing import ROUTE_DTYPE, RouteRecord, routed
from baton.records import TokenIds
from baton.sampler.cohorts import Cohort, probe_decoding
from baton.sampler.kv_cache import SequenceState
from baton.sampler.runners import Advance

logger = logging.getLogger(__name__)

_HEADROOM = 64  # tokens that each sequence must be able to grow by, for another to join them
_PADDING = 4  # micro-batches' worth of cached tokens, which cost about what a further pass does


class BatchedRunner:
    """Advances all running sequences, in one pass for each cohort. Mostly there is one.

    Cohorts that cannot be padded wait instead, until the shorter ones have caught up with them.
    A single sequence is always admitted, whatever the budget. The plain path takes no other.
    """

    runs_ahead = False

    def __init__(self, policy: Policy, cache_bytes: int) -> None:
        self._policy, self._cache_bytes = policy, cache_bytes
        self.decoding = decoding = probe_decoding(policy, self._room())
        is_batched = policy.path == "batched"
        self._most_rows = policy.tuning.decode_rows if is_batched and decoding.has_rows else 1
        if not decoding.has_cache:
            logger.warning("The model's own cache is not exact, so each token reruns its sequence.")
        elif is_batched and not decoding.has_rows:
            logger.warning("The model's own cache has no rows, so it samples one at a time.")
        elif is_batched and not decoding.padded_width:
            logger.info(
                "The model's own cache cannot be padded, so longer prompts wait their turn."
            )
        self._running: dict[SequenceState, Cohort | None] = {}  # None until it is filled in
        self._cohorts: dict[Cohort, list[SequenceState]] = {}  # with those released since a pass
        self._is_full = False  # since the last release
        self._routes: dict[SequenceState, bytearray] = {}  # of the running ones that want them

    def _room(self) -> int:
        room = int(free_bytes(self._policy.device) * self._policy.tuning.memory_share)
        return min(self._cache_bytes, room)

    @cached_property
    def _budget(self) -> int:
        """Set at the first request, when all else is loaded, and then kept."""
        return self._room()

    def admit(self, seq: SequenceState) -> bool:
        if self._running:
            seqs = [*self._running, seq]
            self._is_full = (
                self._is_full or len(seqs) > self._most_rows or not self._fit(seqs, _HEADROOM)
            )
            if self._is_full:
                return False
        self._running[seq] = None
        if seq.request.wants_routes and self._policy.routers:
            self._routes[seq] = bytearray(seq.routes)
        return True

    def grow(self) -> bool:
        is_within = len(self._running) < 2 or self._fit(list(self._running), 0)
        return is_within and not self._padded_too_far()

    def pause(self) -> SequenceState:
        """Take out the shortest response. It is filled in anew when it is admitted again."""
        seqs = self._padded_too_far() or list(self._running)[::-1]
        seq = min(seqs, key=lambda s: s.request.sampled + len(s.tokens))
        self.release(seq)
        return seq

    def advance(self, queued: Tensor | None) -> Advance | None:
        seqs, logits = [], []
        for cohort, members in list(self._cohorts.items()):
            if rows := [row for row, seq in enumerate(members) if self._running.get(seq) is cohort]:
                cohort.select(rows)
                self._cohorts[cohort] = [members[row] for row in rows]
            else:
                del self._cohorts[cohort]
        rigid = [each.width for each in self._cohorts if each.width >= self.decoding.padded_width]
        for cohort, members in self._cohorts.items():
            if not rigid or cohort.width <= min(rigid):
                seqs += members
                with self._recording([[seq] for seq in members]):
                    logits.append(cohort.advance([seq.tokens[-1] for seq in members]))
        unfilled = [seq for seq, cohort in self._running.items() if not cohort]
        for members, first in self._fill(unfilled):
            seqs += members
            logits.append(first)
        if unfilled or len({cohort.width for cohort in self._cohorts}) < len(self._cohorts):
            self._join()
        return seqs, logits[0] if len(logits) == 1 else torch.cat(logits)

    def routes(self, seq: SequenceState) -> bytes:
        return bytes(self._routes.get(seq, seq.routes))

    def release(self, seq: SequenceState) -> None:
        del self._running[seq]
        seq.routes = bytes(self._routes.pop(seq, b""))
        self._is_full = False
        if not self._running:
            self.reset()

    def reset(self) -> None:
        self._running, self._cohorts, self._routes, self._is_full = {}, {}, {}, False

    @contextmanager
    def _recording(self, rows: list[list[SequenceState]]) -> Iterator[None]:
        """Keep the routers' choices in a pass up to the last token of each row's sequences.

        A sequence that is filled in again keeps those with which it was sampled.
        """
        is_wanted = self._routes and any(seq in self._routes for row in rows for seq in row)
        record = RouteRecord(None, False) if is_wanted else None
        with routed(self._policy.model, record):
            yield
        if not record:
            return
        choices = torch.stack(record.choices, 1).unflatten(0, (len(rows), -1))
        for row, own in zip(rows, choices.to("cpu", ROUTE_DTYPE).numpy(), strict=True):
            for seq in filter(self._routes.__contains__, row):
                known = len(self._routes[seq]) // own[0].nbytes
                new = len(seq.request.prompt_ids) + len(seq.tokens) - known
                self._routes[seq] += own[len(own) - new :].tobytes()

    def _fit(self, seqs: list[SequenceState], ahead: int) -> bool:
        """Whether they could all be padded to the longest, so many tokens from now."""
        width = max(
            len(seq.request.prompt_ids) + min(len(seq.tokens) + ahead, seq.request.max_tokens - 1)
            for seq in seqs
        )
        return self.decoding.bytes_of(len(seqs), width) <= self._budget

    def _padded_too_far(self) -> list[SequenceState]:
        """Those whose next token would lie beyond what the probe has proved for padded rows."""
        found = []
        for cohort, members in self._cohorts.items():
            if cohort.width >= self.decoding.padded_width and cohort.is_padded:
                rows = zip(members, cohort.lengths, strict=True)
                lengths = {seq: n for seq, n in rows if self._running.get(seq) is cohort}
                if (width := max(lengths.values(), default=0)) >= self.decoding.padded_width:
                    found += [seq for seq, length in lengths.items() if length < width]
        return found

    def _fill(self, seqs: list[SequenceState]) -> list[tuple[list[SequenceState], Tensor]]:
        """Pass each distinct context through the model once, with others of its length."""
        by_length: dict[int, dict[TokenIds, list[SequenceState]]] = defaultdict(dict)
        for seq in seqs:
            context = tuple(seq.context().tolist())
            by_length[len(context)].setdefault(context, []).append(seq)
        filled = []
        for length, sharing in by_length.items():
            contexts, size = list(sharing), max(self._policy.tuning.micro_batch_tokens // length, 1)
            for start in range(0, len(contexts), size):
                batch = contexts[start : start + size]
                images = [sharing[context][0].request.images for context in batch]
                with self._recording([sharing[context] for context in batch]):
                    cohort, logits = Cohort.filled(self._policy, self.decoding, batch, images)
                rows = [row for row, context in enumerate(batch) for _ in sharing[context]]
                members = [seq for context in batch for seq in sharing[context]]
                filled.append((members, logits[rows]))
                if self.decoding.has_cache:
                    cohort.select(rows)
                    self._cohorts[cohort] = members
                    self._running |= dict.fromkeys(members, cohort)
        return filled

    def _join(self) -> None:
        """Join cohorts, from the widest down, while their padding costs less than a pass."""
        if len(self._cohorts) < 2:
            return
        outlines = {cohort: cohort.outline() for cohort in self._cohorts}
        groups: list[list[Cohort]] = []
        for cohort in sorted(self._cohorts, key=lambda each: -each.width):
            first = groups[-1][0] if groups else None
            if first and outlines[first] == outlines[cohort] and self._pays([*groups[-1], cohort]):
                groups[-1].append(cohort)
            else:
                groups.append([cohort])
        for first, *others in groups:
            if others:
                first.join(others)
                self._cohorts[first] += [seq for each in others for seq in self._cohorts.pop(each)]
                self._running |= dict.fromkeys(self._cohorts[first], first)

    def _pays(self, cohorts: list[Cohort]) -> bool:
        width, last = cohorts[0].width, cohorts[-1]
        if last.width == width:
            return True
        left = max(seq.request.max_tokens - len(seq.tokens) - 1 for seq in self._cohorts[last])
        if width + min(left, _HEADROOM) > self.decoding.padded_width:
            return False
        lengths = [length for cohort in cohorts for length in cohort.lengths]
        padding = width * len(lengths) - sum(lengths) if self.decoding.token_bytes else 0
        return padding <= max(_PADDING * self._policy.tuning.micro_batch_tokens, sum(lengths) // 4)
