"""Every size that is tuned to a kind of device."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class Tuning:
    """Sizes at which a kind of device is efficient. They change speed and memory, never results."""

    micro_batch_tokens: int  # more would not be faster
    tile_queries: int  # tokens in one attention call
    tile_keys: int  # cached tokens that one decoding call gathers
    key_read_cost: float  # reading a cached token, in units of one query attending to it
    head_chunk: int  # logits that exist at once
    softmax_block: int  # logits that one pass of element-wise work covers
    decode_rows: int  # responses decoded together
    draft_rows: int  # rows that cost little more than one, so that drafts may fill them
    replays_decoding: bool  # whether launching kernels costs more than padding to fixed shapes
    transposed_rows: range  # row counts at which W @ x.T beats x @ W.T
    memory_share: float  # of the free memory, what one phase may take

    def head_bytes(self, logits: float = math.inf) -> int:
        """What the output head holds: a chunk of float32 logits, and two blocks made from it."""
        return int(4 * min(self.head_chunk, logits) + 8 * min(self.softmax_block, logits))


_CPU = Tuning(
    micro_batch_tokens=768,
    tile_queries=128,
    tile_keys=2**12,
    key_read_cost=24,
    head_chunk=2**25,
    softmax_block=2**19,
    decode_rows=64,
    draft_rows=8,
    replays_decoding=False,
    transposed_rows=range(2, 129),
    memory_share=0.5,
)
_ACCELERATOR = Tuning(
    micro_batch_tokens=16384,
    tile_queries=1024,
    tile_keys=2**18,
    key_read_cost=64,
    head_chunk=2**27,
    softmax_block=2**27,
    decode_rows=512,
    draft_rows=0,  # a pass with drafts is not recorded, and would cost several that are
    replays_decoding=True,
    transposed_rows=range(0),
    memory_share=0.7,
)


def tuning(device: torch.device) -> Tuning:
    return _CPU if device.type == "cpu" else _ACCELERATOR
