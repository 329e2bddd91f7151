"""Which device there is, and its dtype, memory and kernels."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def get_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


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


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """Have glibc keep freed tensors' memory, as an accelerator's allocator does.

    By default it hands large blocks back at once, and each phase of a step then takes a page
    fault for every 4 KiB that it touches.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, -1)
    try:
        yield
    finally:  # to the values that glibc settles on by itself
        libc.mallopt(mmap_max, 65536)
        libc.mallopt(mmap_threshold, 2**25)
        libc.mallopt(trim_threshold, 2**26)
        libc.malloc_trim(0)


def release_memory(device: torch.device) -> None:
    """Hand back what one phase has freed, so that the next can allocate it in other sizes."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
