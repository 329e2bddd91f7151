"""The only module that knows which hardware there is."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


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
    transposed_rows: range  # row counts at which W @ x.T beats x @ W.T
    memory_share: float  # of the free memory, what one phase may take


_CPU = Tuning(
    micro_batch_tokens=448,
    tile_queries=128,
    tile_keys=2**12,
    key_read_cost=8,
    head_chunk=2**24,
    softmax_block=2**19,
    decode_rows=64,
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
    transposed_rows=range(0),
    memory_share=0.7,
)


def get_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def tuning(device: torch.device) -> Tuning:
    return _CPU if device.type == "cpu" else _ACCELERATOR


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolve `model.dtype`."""
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    # psutil reports the host, but a container is killed at its own limit.
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        free = min(free, int(text) - psutil.Process().memory_info().rss)
    return max(free, 0)


def attention_kernels() -> AbstractContextManager[None]:
    """Leave out cuDNN's, which is planned anew for each shape, where tiles have ever new ones."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def is_out_of_memory(error: BaseException) -> bool:
    # The host allocator has no error type of its own.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate" in str(error)


def release_memory(device: torch.device) -> None:
    """Hand back what one phase has freed, so that the next can allocate it in other sizes."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
