"""Every size that is tuned to a kind of device."""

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
    replays_decoding: bool  # whether launching kernels costs more than padding to fixed shapes
    transposed_rows: range  # row counts at which W @ x.T beats x @ W.T
    memory_share: float  # of the free memory, what one phase may take


_CPU = Tuning(
    micro_batch_tokens=768,
    tile_queries=128,
    tile_keys=2**12,
    key_read_cost=24,
    head_chunk=2**25,
    softmax_block=2**19,
    decode_rows=64,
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
    replays_decoding=True,
    transposed_rows=range(0),
    memory_share=0.7,
)


def tuning(device: torch.device) -> Tuning:
    return _CPU if device.type == "cpu" else _ACCELERATOR
