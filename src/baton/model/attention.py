"""The one attention function, which serves training over a prefix tree and cached decoding.

Tokens lie in one flat row. A *tile* is a run of neighbouring queries, the keys that any of them
can see, and a mask between the two. Cost follows the tiles, not the square of the row's length.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from baton.device.hardware import attention_kernels
from baton.device.sizes import tuning
from baton.device.upload import upload
from baton.model.activations import is_recomputing, rebuilt_by
from baton.model.routing import Route
from baton.model.sequence_parallel import Dealt

IMPLEMENTATION = "baton"
KEY_ALIGNMENT = 16  # fused kernels copy a mask whose rows are not aligned
_FOLDED_MASK = 2**17

Path = np.ndarray  # where each token of one sequence lies among the keys, from its first token on
# Takes a layer's new keys and values, [tokens, heads, size], and gives those that tiles index.
KeyStore = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(slots=True)
class Tiles:
    """Tiles of one shape, attended in one call."""

    keys: Tensor  # [tiles, keys]
    key_positions: Tensor  # [tiles, keys]
    query_positions: Tensor  # [tiles, queries]
    on_path: Tensor  # [tiles, queries, keys], or with `runs` [tiles, runs, keys]
    runs: Tensor | None = None  # [queries]: each one's run, whose later keys it does not see
    keeps_bias: bool = True
    _biases: dict[tuple[int | None, int], Tensor] = field(default_factory=dict, init=False)

    def bias(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """The additive mask. In a short pass it is made once, and shared by all layers."""
        if not self.keeps_bias:
            return rebuilt_by(partial(self._bias, window, repeats, dtype))
        if (window, repeats) not in self._biases:
            self._biases[window, repeats] = self._bias(window, repeats, dtype)
        return self._biases[window, repeats]

    def _bias(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        visible, queries = self.on_path, self.query_positions[:, :, None]
        keys = self.key_positions[:, None, :]
        if self.runs is not None:
            visible = visible.index_select(1, self.runs).logical_and_(keys <= queries)
        if window is not None:
            visible = visible & (keys > queries - window)
        visible = visible.repeat(1, repeats, 1) if repeats > 1 else visible
        bias = torch.full_like(visible[:, None], -torch.inf, dtype=dtype)
        return bias.masked_fill_(visible[:, None], 0)


@dataclass(frozen=True, slots=True)
class Layout:
    """How one forward pass attends. Its tiles cover the pass's tokens in order."""

    tiles: Sequence[Tiles]
    store: KeyStore
    route: Route | None = None  # of a mixture of experts
    dealt: Dealt | None = None  # where other ranks have the other tokens


def aligned(keys: int) -> int:
    return -(-keys // KEY_ALIGNMENT) * KEY_ALIGNMENT


def tile_runs(runs: Sequence[tuple[Path, int]], device: torch.device) -> list[Tiles]:
    """Tile runs of queries. A run is the last so many tokens of a path."""
    # The masks of a sequence of n tokens have n * n / 2 numbers between them.
    sizes = tuning(device)
    keeps = sum(len(path) * count for path, count in runs) <= sizes.head_chunk // 2
    return [_tile(pieces, keeps, device) for pieces in _pieces(runs, sizes.tile_queries)]


def _pieces(runs: Sequence[tuple[Path, int]], limit: int) -> Iterator[list[tuple[Path, int]]]:
    """Cut long runs and join short ones, to at most `limit` queries a tile."""
    pieces: list[tuple[Path, int]] = []
    used = 0
    for path, count in runs:
        for start in range(len(path) - count, len(path), limit):
            size = min(limit, len(path) - start)
            if used + size > limit:
                yield pieces
                pieces, used = [], 0
            pieces.append((path[: start + size], size))
            used += size
    if pieces:
        yield pieces


def _tile(pieces: list[tuple[Path, int]], keeps_bias: bool, device: torch.device) -> Tiles:
    keys = np.unique(np.concatenate([path for path, _ in pieces]))
    queries = np.concatenate([np.arange(len(path) - size, len(path)) for path, size in pieces])
    key_positions = np.zeros(aligned(len(keys)), np.int64)
    on_path = np.zeros((len(pieces), len(key_positions)), bool)
    for run, (path, _) in enumerate(pieces):
        columns = np.searchsorted(keys, path)
        key_positions[columns] = np.arange(len(path))
        on_path[run, columns] = True
    runs = np.repeat(np.arange(len(pieces)), [size for _, size in pieces])
    # Pad with a real key: a masked NaN from unwritten memory would still spread.
    keys = np.pad(keys, (0, len(key_positions) - len(keys)), mode="edge")
    to = partial(upload, device=device)
    rows = to(keys)[None], to(key_positions)[None], to(queries)[None], to(on_path)[None]
    return Tiles(*rows, to(runs), keeps_bias)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    *,
    baton_layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' signature: inputs are [1, heads, tokens, size], output [1, tokens, ...]."""
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    work = partial(attend, baton_layout, id(module), scale=scale, window=window, softcap=softcap)
    if baton_layout.dealt:
        return baton_layout.dealt.attend(work, query, key, value)[None], None
    return work(query, key, value)[None], None


def attend(
    layout: Layout,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None = None,
) -> Tensor:
    """Inputs and output are [tokens, heads, size]."""
    key, value = layout.store(layer, key, value)
    queries: Sequence[Tensor] = [query]
    if len(layout.tiles) > 1:
        queries = query.split([tiles.query_positions.numel() for tiles in layout.tiles])
    one: Callable[..., Tensor] = _attend
    # `lean` does not reach into a recomputed layer, nor cover explicit scores. There each tile is
    # made again in its turn, or the layer would hold memory quadratic in its length.
    if torch.is_grad_enabled() and (softcap or (is_recomputing() and len(queries) > 1)):
        one = partial(checkpoint, _attend_again, use_reentrant=False, preserve_rng_state=False)
    outputs = [
        one(tiles, part, key, value, scale, window, softcap)
        for tiles, part in zip(layout.tiles, queries, strict=True)
    ]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _attend(
    tiles: Tiles,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    count, rows = tiles.query_positions.shape
    heads, size = query.shape[1:]
    group = heads // key.shape[1]
    # Heads that share keys become further queries of one head, so that each key is read once.
    # That repeats the mask, so large tiles repeat the keys instead.
    fold = group if rows <= 16 or rows * tiles.keys.shape[1] <= _FOLDED_MASK else 1
    query = query.view(count, rows, heads, size).transpose(1, 2)
    query = query.reshape(count, heads // fold, fold * rows, size)
    key, value = (
        rebuilt_by(partial(_gather, states, tiles.keys, group // fold)) for states in (key, value)
    )
    bias = tiles.bias(window, fold, query.dtype)
    if softcap is None:
        output = F.scaled_dot_product_attention(query, key, value, bias, scale=scale)
    else:
        scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap + bias
        output = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    return output.reshape(count, heads, rows, -1).transpose(1, 2).flatten(0, 1)


def _gather(states: Tensor, keys: Tensor, repeats: int) -> Tensor:
    """[tokens, heads, size] to [tiles, heads * repeats, keys, size]."""
    gathered = states.index_select(0, keys.view(-1)).view(*keys.shape, *states.shape[1:])
    gathered = gathered.transpose(1, 2)
    return gathered.repeat_interleave(repeats, dim=1) if repeats > 1 else gathered


def _attend_again(*args: Any) -> Tensor:
    with attention_kernels():  # backward reruns this outside the forward pass's context
        return _attend(*args)


def _window(*, local_size: int | None = None, **_: Any) -> int | None:
    """Stands in for the mask that a model builds, and so reaches each layer that would use it.

    The mask is what transformers obeys. The `sliding_window` argument can disagree with it.
    """
    return local_size


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _window)
