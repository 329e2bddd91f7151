"""The sampler's forward pass through the model's own layers, as a CUDA graph where it decodes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.attention import DecodeRows, Kernels
from baton.attention.interface import DecodePlan, TreePlan, power_of_two
from baton.attention.recurrent.interface import DISCARDED, SegmentPlan
from baton.device.kernels import CudaGraphRunner
from baton.device.memory import upload
from baton.model import Policy
from baton.model.architectures import architecture_of
from baton.model.attention import AttentionMetadata
from baton.model.latent import latent_size
from baton.model.pass_images import PassImages
from baton.model.recurrence import Recurrence
from baton.sampler.kv_cache import KVCache, Row, Span


class PagedForward:
    """Fills in spans and decodes rows, with attention over the KV cache."""

    def __init__(self, policy: Policy, weights_move: bool) -> None:
        self._policy, self._graphs = policy, CudaGraphRunner(policy.device)
        self._kernels = _cached_kernels(policy)
        self._replays = self._kernels.decode.is_static and policy.tuning.replays_decoding
        self.keeps_cache = self._replays and not weights_move
        self.reset()

    def reset(self) -> None:
        self._graphs.clear()
        # The slot at each position of each running sequence. A pass adds only its own tokens'.
        self._table = torch.empty(0, 0, dtype=torch.int32, device=self._policy.device)

    def hidden(
        self, cache: KVCache, spans: Sequence[Span], rows: Sequence[Row], queued: Tensor | None
    ) -> Tensor:
        """The last states of the spans' tokens, and then of the rows. `queued` has drawn tokens."""
        device, kernels = self._policy.device, self._kernels
        replays = self._replays and not spans and not self._graphs.failed
        size = _padded(len(rows)) if replays else len(rows)
        # Each token's id, position and slot; a row's place in the table, its draw and its state;
        # and what earlier images add to a row's position.
        parts = [_span_columns(span) for span in spans]
        decode = None
        if rows:
            self._update_table(cache, rows)
            columns = np.array([
                (token, at, o.path[at], o.table_row, draw, o.state, o.shift, o.group, o.shared)
                for o, at, token, draw in rows
            ]).T  # fmt: skip
            described = DecodeRows(columns[3], columns[1], columns[7], columns[8])
            decode = kernels.decode(described, size, kernels.layers)
            padding = np.array([0, 0, cache.spare_slot, cache.spare_row, -1, DISCARDED, 0])[:, None]
            parts += [columns[:7], padding.repeat(size - len(rows), 1)]
        tokens = upload(np.concatenate(parts, 1), device)
        if queued is not None:
            tokens[0] = torch.where(tokens[4] >= 0, queued[tokens[4].clamp(min=0)], tokens[0])
        tree = kernels.tree([span.run for span in spans]) if spans else None
        segments = (
            kernels.segments(span_segments(spans), device) if spans and cache.recurrent else None
        )
        images = span_images(self._policy, spans)
        forward = partial(self._forward, cache, tree, segments, images, decode, size)
        arrays = [upload(array, device) for array in decode.arrays] if decode else []
        if replays:
            return self._graphs(forward, tokens, *arrays)[: len(rows)]
        return forward(tokens, *arrays)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._policy.head.logits(hidden)

    def _update_table(self, cache: KVCache, rows: Sequence[Row]) -> None:
        table, width = self._table, max(len(row.slots.path) for row in rows)
        if width > table.shape[1]:
            self._graphs.clear()  # they point into the old one
            self._table = table.new_empty(cache.spare_row + 1, power_of_two(max(width, 16)))
            self._table[: len(table), : table.shape[1]] = table
        for own, position, _, _ in rows:
            if own.in_table < position:
                slots = upload(own.path[own.in_table : position], table.device)
                self._table[own.table_row, own.in_table : position] = slots
            own.in_table = position + 1

    def _forward(
        self,
        cache: KVCache,
        tree: TreePlan | None,
        segments: SegmentPlan | None,
        images: PassImages | None,
        decode: DecodePlan | None,
        rows: int,
        tokens: Tensor,
        *arrays: Tensor,
    ) -> Tensor:
        ids, positions, slots, table_rows, _, states, shifts = tokens
        first, routers = len(ids) - rows, self._policy.routers
        if decode:
            self._table[table_rows[first:], positions[first:]] = slots[first:].int()

        def attend(query: Tensor, *layer: Any) -> Tensor:
            parts = [tree(query[:first], *layer)] if tree else []
            if decode:
                parts.append(decode(self._table, arrays, query[first:], *layer))
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        recurrence = None
        if cache.recurrent:
            plans: list[Any] = [(segments, slice(first))] if segments else []
            plans += [(self._kernels.steps(states[first:]), slice(first, None))] if rows else []
            recurrence = Recurrence(plans, partial(cache.recurrent.pool, ids.device))
        route = routers and partial(cache.write_route, slots, routers)
        store = partial(cache.write, slots)
        metadata = AttentionMetadata(attend, store, route, None, recurrence, True, images)
        return self._policy.hidden(ids, positions + shifts, metadata)


def _cached_kernels(policy: Policy) -> Kernels:
    """Those for the layers as the cache holds them."""
    config, kernels = policy.model.config.get_text_config(decoder=True), policy.kernels
    if not architecture_of(config).latent_attention:
        return kernels
    layers = (layer._replace(key_heads=1, size=latent_size(config)) for layer in kernels.layers)
    return replace(kernels, layers=tuple(layers), has_gradients=False)


def span_images(policy: Policy, spans: Sequence[Span]) -> PassImages | None:
    if not any(images := [span.images for span in spans]):
        return None
    return PassImages(policy.encoder, [span.run for span in spans], images, is_sampling=True)


def span_segments(spans: Sequence[Span]) -> np.ndarray:
    ends = np.cumsum([len(span.tokens) for span in spans])
    return np.column_stack([np.r_[0, ends[:-1]], ends, [span.states for span in spans]])


def _span_columns(span: Span) -> np.ndarray:
    columns = np.full((7, len(span.tokens)), -1)
    positions = np.arange(len(span.path) - len(span.tokens), len(span.path))
    columns[:3] = span.tokens, positions, span.path[positions]
    columns[6] = 0
    return columns


def _padded(rows: int) -> int:
    """One of a few sizes, so that a recorded pass serves many: 20 of them up to 512 rows."""
    step = max(power_of_two(rows) // 8, 8)
    return -(-rows // step) * step
