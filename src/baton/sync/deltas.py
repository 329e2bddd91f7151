"""Deltas: the elements of a piece whose bits have changed since the last hand-over.

A delta is [2 * changes] in int16. Its first half has each change's distance to the next, and its
second half the new bits. Only dtypes of two bytes get one: in float32 a step changes every weight.
"""

from collections.abc import Container, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from baton.device.hardware import free_bytes
from baton.sync.plan import Piece, PieceKey, TransferPlan

_LONGEST_GAP = 2**15 - 1  # every so many elements count as changed, so that a gap fits in int16
_CHUNK = 64 * _LONGEST_GAP  # elements compared at a time
_MOST_CHANGED = 1 / 4  # at which a delta has half the piece's bytes, and is no quicker than it
_HOST_SHARE = 1 / 4  # of a process's part of the free memory


def encode(new: Tensor, old: Tensor) -> Tensor | None:
    """The delta from `old` to `new`, on the host. None if too much has changed."""
    gaps, values, left = [], [], len(new) * _MOST_CHANGED
    for now, then in zip(_bits(new).split(_CHUNK), _bits(old).split(_CHUNK), strict=True):
        places = _differing(now, then)
        if (left := left - len(places)) <= 0:
            return None
        gaps.append(places.diff(append=places.new_tensor([len(now)])).short().cpu())
        values.append(now[places].cpu())
    return torch.cat(gaps + values)


def apply(delta: Tensor, flat: Tensor) -> None:
    """Write the changes into a piece's elements."""
    gaps, values = _bits(delta).to(flat.device).chunk(2)
    # Damage on the way is for the checksum to find. A bad index would end a GPU's process.
    places = gaps.cumsum(0).sub_(gaps).clamp_(0, len(flat) - 1)
    _bits(flat)[places] = values


def _bits(flat: Tensor) -> Tensor:
    """As numbers, -0.0 would equal 0.0 and a NaN would differ from itself."""
    return flat.view(torch.int16)


def _differing(now: Tensor, then: Tensor) -> Tensor:
    if now.is_cpu:  # several times as fast as torch
        mask = np.from_dlpack(now) != np.from_dlpack(then)
        mask[::_LONGEST_GAP] = True
        return torch.from_numpy(np.flatnonzero(mask))
    return _differing_on_device(now, then)


def _differing_on_device(now: Tensor, then: Tensor) -> Tensor:
    mask = now != then.to(now.device)
    mask[::_LONGEST_GAP] = True
    return mask.nonzero().view(-1)


class Snapshot:
    """A sender's copy on the host of its buckets as it last compared them, with their deltas."""

    def __init__(self) -> None:
        self.pieces: dict[PieceKey, Tensor] = {}
        self.deltas: dict[PieceKey, Tensor] = {}  # which led to `pieces`
        self.sums: dict[int, list[int]] = {}  # of the pieces, by bucket

    @torch.inference_mode()
    def update(self, parts: Mapping[Piece, Tensor]) -> list[int | None]:
        """Take a bucket's present elements. Returns each piece's changes, or None for no delta."""
        changes: list[int | None] = []
        for piece, new in parts.items():
            old, delta = self.pieces.get(piece.key), None
            self.deltas.pop(piece.key, None)
            if old is None:
                self.pieces[piece.key] = new.to("cpu", copy=True)
            elif piece.may_be_delta and (delta := encode(new, old)) is not None:
                self.deltas[piece.key] = delta
                apply(delta, old)
            else:
                old.copy_(new)
            changes.append(None if delta is None else len(delta) // 2)
        return changes

    def payload(self, piece: Piece) -> Tensor:
        """What travels for it."""
        if piece.changes is None:
            return self.pieces[piece.key]
        return self.deltas.pop(piece.key).view(piece.dtype)


def host_room(neighbours: int, held: Iterable[Tensor]) -> int:
    """The bytes that one of a node's `neighbours` may keep, in the place of what it has `held`."""
    free = free_bytes(torch.device("cpu"), neighbours)
    return int((free + sum(each.nbytes for each in held)) * _HOST_SHARE)


def buckets_to_keep(
    plan: TransferPlan, sender_room: float, receiver_room: float, frozen: Container[str] = ()
) -> tuple[frozenset[int], int]:
    """The buckets that can have deltas and whose copies fit, and how many more do not fit.

    A `frozen` weight travels only once.
    """
    kept, left_out, total, by_sender = set(), 0, 0, [0] * plan.senders
    for index, bucket in enumerate(plan.buckets()):
        size, sender = sum(piece.nbytes for piece in bucket), plan.sender_of(index)
        if (
            2
            * sum(
                piece.nbytes for piece in bucket if piece.may_be_delta and piece.name not in frozen
            )
            <= size
        ):
            continue
        if by_sender[sender] + size > sender_room or total + size > receiver_room:
            left_out += 1
            continue
        kept.add(index)
        by_sender[sender] += size
        total += size
    return frozenset(kept), left_out
