"""The images of a pass on the fast path: their features, their positions and their attention."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from baton.attention import KeyPath, Run, Scoring
from baton.device.kernels import attention_kernels
from baton.device.memory import upload
from baton.images import ImageRef
from baton.model.architectures import architecture_of
from baton.model.image_encoder import ImageEncoder, as_rows
from baton.records import Images


class _Piece(NamedTuple):
    """Neighbouring tokens of one image, as far as they are in the pass."""

    image: ImageRef
    features: slice  # among the image's
    rows: slice  # of the pass
    path: KeyPath  # of their sequence, up to the last of them


class PassImages:
    """`images` has those of each run's whole sequence. The runs' tokens lie first in the pass."""

    def __init__(
        self,
        encoder: ImageEncoder,
        runs: Sequence[Run],
        images: Sequence[Images],
        *,
        is_sampling: bool = False,
    ) -> None:
        self._encoder, self._is_sampling = encoder, is_sampling
        self._runs = list(zip(runs, images, strict=True))
        self._pieces = list(self._find_pieces())
        config = encoder.source.config
        self._architecture = architecture_of(config)
        self._sees_ahead = self._architecture.image_attention(config.get_text_config(decoder=True))
        self._keys: dict[tuple[int, int | None], tuple[Tensor, Tensor | None]] = {}

    def positions(self, plain: Tensor) -> Tensor:
        """The tokens' positions as the model counts them: [tokens] or [tokens, 3]."""
        if not self._architecture.has_mrope:
            return plain
        offsets, row = np.zeros((len(plain), 3), np.int64), 0
        for (path, count), images in self._runs:
            whole = _offsets(self._encoder, images, len(path))
            offsets[row : row + count], row = whole[len(path) - count :], row + count
        return plain[:, None] + upload(offsets, plain.device)

    def ids(self, keyed: Tensor) -> Tensor:
        return keyed.masked_fill(keyed < 0, self._encoder.source.processor.token)

    def arguments(self, embeddings: Tensor, ulysses: Any = None) -> dict[str, Any]:
        """The language model's, from the embeddings of this rank's tokens, [1, tokens, hidden]."""
        if not self._pieces:
            return {"inputs_embeds": embeddings}
        encoded = {}
        for image in dict.fromkeys(piece.image for piece in self._pieces):
            found = self._encoder.encode(image, is_sampling=self._is_sampling)
            nested = found["pooler_output"], *found.get("deepstack_features", ())
            encoded[image] = torch.stack(list(map(as_rows, nested)))
        levels = torch.cat([encoded[p.image][:, p.features] for p in self._pieces], 1)
        rows, device = np.r_[tuple(piece.rows for piece in self._pieces)], embeddings.device
        if ulysses:
            own = np.flatnonzero(rows % ulysses.group.size == ulysses.group.rank)
            rows, levels = rows[own] // ulysses.group.size, levels[:, upload(own, device)]
        places, (first, *deeper) = upload(rows, device), levels.to(embeddings.dtype)
        arguments: dict[str, Any] = {"inputs_embeds": embeddings.index_copy(1, places, first[None])}
        if deeper:  # Qwen3-VL adds further features after each of its first layers
            mask = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.bool)
            arguments["visual_pos_masks"] = mask.index_fill_(1, places, True)
            arguments["deepstack_visual_embeds"] = deeper
        return arguments

    def attended(
        self, causal: Tensor, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        """A layer's output. Where an image's tokens see each other, theirs is made anew."""
        if not (self._pieces and self._sees_ahead[scoring.window is not None]):
            return causal
        parts, end = [], 0
        for number, piece in enumerate(self._pieces):
            keys, mask = self._visible(number, scoring.window, query.device)
            given = query[piece.rows], key, value, keys, mask, scoring.scale
            # Or backward would keep a copy of the context's keys for each image.
            own = checkpoint(_attend, *given, use_reentrant=False)
            parts += [causal[end : piece.rows.start], own]
            end = piece.rows.stop
        return torch.cat([*parts, causal[end:]])

    def _visible(
        self, number: int, window: int | None, device: torch.device
    ) -> tuple[Tensor, Tensor | None]:
        """A window limits how far a token sees back, but not how far ahead."""
        if (number, window) not in self._keys:
            _, _, rows, path = self._pieces[number]
            first = len(path) - (rows.stop - rows.start)
            low, mask = max(first - window + 1, 0) if window else 0, None
            if window and len(path) - window > low:
                at = torch.arange(low, len(path), device=device)
                mask = at > at[first - low :, None] - window
            self._keys[number, window] = upload(path[low:], device, torch.int64), mask
        return self._keys[number, window]

    def _find_pieces(self) -> Iterator[_Piece]:
        row = 0
        for (path, count), images in self._runs:
            first = len(path) - count
            for image, runs in images:
                done = 0
                for start, end in runs:
                    low, high = max(start, first), min(end, len(path))
                    if low < high:
                        features = slice(done + low - start, done + high - start)
                        rows = slice(row + low - first, row + high - first)
                        yield _Piece(image, features, rows, path[:high])
                    done += end - start
            row += count


def position_shift(encoder: ImageEncoder, images: Images) -> int:
    """What the images add to the position of each token after them."""
    if not (images and architecture_of(encoder.source.config).has_mrope):
        return 0
    return int(_offsets(encoder, images, images[-1].end + 1)[-1, 0])


def _offsets(encoder: ImageEncoder, images: Images, length: int) -> np.ndarray:
    """M-RoPE counts time, rows and columns. Text goes on after the longer side of an image."""
    offsets = np.zeros((max(length, images[-1].end if images else 0), 3), np.int64)
    for span in images:
        merged = encoder.source.config.vision_config.spatial_merge_size
        _, height, width = (encoder.shapes(span.image)["image_grid_thw"][0] // merged).tolist()
        place = np.arange(height * width)
        grid = np.stack([0 * place, place // width, place % width], 1)
        offsets[span.start : span.end] += grid - place[:, None]
        offsets[span.end :] += max(height, width) - height * width
    return offsets[:length]


def _attend(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    inputs = query, key.index_select(0, keys), value.index_select(0, keys)
    query, key, value = (each.transpose(0, 1)[None] for each in inputs)
    with attention_kernels():
        output = F.scaled_dot_product_attention(
            query, key, value, mask, scale=scale, enable_gqa=True
        )
    return output[0].transpose(0, 1)
