"""The one attention function, and the prefix trees that it serves beside cached decoding.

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

from baton.device.hardware import tuning
from baton.device.kernels import attention_kernels
from baton.device.memory import upload
from baton.model.activations import in_recomputed_layer, recomputable
from baton.records import TokenIds

IMPLEMENTATION = "baton"
KEY_ALIGNMENT = 16  # fused kernels copy a mask whose rows are not aligned
_FOLDED_MASK = 2**17
# What transformers passes on to attention that has no say in its result. See also `_window`.
_IDLE_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "return_dict", "sliding_window"}
_IDLE_ARGUMENTS |= {"output_attentions", "output_hidden_states", "output_router_logits"}

KeyPath = (
    np.ndarray
)  # where each token of one sequence lies among the keys, from its first token on
# Takes a layer's new keys and values, [tokens, heads, size], and gives those that tiles index.
KeyStore = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
# From a mixture's router, by number, and its choices, [tokens, k], to those that are to be used.
Route = Callable[[int, Tensor], Tensor]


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
            return recomputable(partial(self._bias, window, repeats, dtype))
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
class AttentionMetadata:
    """How one forward pass attends. Its tiles cover the pass's tokens in order."""

    tiles: Sequence[Tiles]
    store: KeyStore
    route: Route | None = None  # of a mixture of experts
    ulysses: Any = None  # a `UlyssesShard`, where other ranks have the other tokens


def aligned(keys: int) -> int:
    return -(-keys // KEY_ALIGNMENT) * KEY_ALIGNMENT


def tile_runs(runs: Sequence[tuple[KeyPath, int]], device: torch.device) -> list[Tiles]:
    """Tile runs of queries. A run is the last so many tokens of a path."""
    # The masks of a sequence of n tokens have n * n / 2 numbers between them.
    sizes = tuning(device)
    keeps = sum(len(path) * count for path, count in runs) <= sizes.head_chunk // 2
    return [_tile(pieces, keeps, device) for pieces in _pieces(runs, sizes.tile_queries)]


def _pieces(runs: Sequence[tuple[KeyPath, int]], limit: int) -> Iterator[list[tuple[KeyPath, int]]]:
    """Cut long runs and join short ones, to at most `limit` queries a tile."""
    pieces: list[tuple[KeyPath, int]] = []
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


def _tile(pieces: list[tuple[KeyPath, int]], keeps_bias: bool, device: torch.device) -> Tiles:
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
    baton_metadata: AttentionMetadata,
    scaling: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """What transformers calls: inputs are [1, heads, tokens, size], output [1, tokens, ...]."""
    unknown = [name for name in others.keys() - _IDLE_ARGUMENTS if others[name] is not None]
    if refused := unknown + ["dropout"] * bool(dropout) + ["is_causal"] * (is_causal is False):
        raise TypeError(f"baton's attention does not implement {', '.join(sorted(refused))}")
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    work = partial(attend, baton_metadata, id(module), scale=scale, window=window, softcap=softcap)
    if baton_metadata.ulysses:
        return baton_metadata.ulysses.attend(work, query, key, value)[None], None
    return work(query, key, value)[None], None


def attend(
    metadata: AttentionMetadata,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None = None,
) -> Tensor:
    """Attention over a pass's tiles. Inputs and output are [tokens, heads, size]."""
    key, value = metadata.store(layer, key, value)
    queries: Sequence[Tensor] = [query]
    if len(metadata.tiles) > 1:
        queries = query.split([tiles.query_positions.numel() for tiles in metadata.tiles])
    one: Callable[..., Tensor] = _attend
    # Selective recomputation does not reach into a recomputed layer, nor cover explicit scores.
    # There each tile is made again in its turn, or memory would be quadratic in the length.
    if torch.is_grad_enabled() and (softcap or (in_recomputed_layer.get() and len(queries) > 1)):
        one = partial(checkpoint, _attend_again, use_reentrant=False, preserve_rng_state=False)
    outputs = [
        one(tiles, part, key, value, scale, window, softcap)
        for tiles, part in zip(metadata.tiles, queries, strict=True)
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
        recomputable(partial(_gather, states, tiles.keys, group // fold)) for states in (key, value)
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
    """The sliding window, which stands in for a model's mask and so reaches each layer with it.

    The mask is what transformers obeys. The `sliding_window` argument can disagree with it.
    """
    return local_size


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _window)


@dataclass(frozen=True, slots=True)
class PrefixTree:
    """Sequences in one row of tokens, in which what they share passes through the model once."""

    tokens: Tensor  # [nodes], depth first
    positions: Tensor  # [nodes]
    tiles: list[Tiles]
    nodes: list[KeyPath]  # for each sequence, the node of each of its tokens

    def metadata(self) -> AttentionMetadata:
        """Attend within the tree alone."""
        return AttentionMetadata(self.tiles, lambda _, key, value: (key, value))

    layout = metadata


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def prefix_tree(
    sequences: Sequence[TokenIds],
    device: torch.device,
    prefixes: Sequence[KeyPath] | None = None,
    prefix_nodes: int = 0,
) -> PrefixTree:
    """The tree of `sequences`, each of which may continue a prefix: a path in an earlier tree.

    The tiles then index the earlier tree's `prefix_nodes` keys, followed by this tree's.
    """
    empty = np.zeros(0, np.int64)
    prefixes = prefixes or [empty] * len(sequences)
    tips = [int(prefix[-1]) if len(prefix) else -1 for prefix in prefixes]
    tokens: list[int] = []
    positions: list[int] = []
    runs: list[tuple[KeyPath, int]] = []
    nodes = [empty] * len(sequences)
    last = None
    # In sorted order, no earlier sequence shares more with a sequence than the one just before.
    for index in sorted(range(len(sequences)), key=lambda i: (tips[i], sequences[i])):
        sequence, prefix, known = sequences[index], prefixes[index], empty
        if last is not None and tips[last] == tips[index]:
            known = nodes[last][: shared_length(sequences[last], sequence)]
        new = len(sequence) - len(known)
        nodes[index] = np.concatenate([known, np.arange(len(tokens), len(tokens) + new)])
        tokens += sequence[len(known) :]
        positions += range(len(prefix) + len(known), len(prefix) + len(sequence))
        runs.append((np.concatenate([prefix, nodes[index] + prefix_nodes]), new))
        last = index
    return PrefixTree(
        upload(tokens, device), upload(positions, device), tile_runs(runs, device), nodes
    )
