"""Which device there is, and its dtype, memory and kernels."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from baton.device import get_device_id, get_device_name

_processes_on_host = 1


@dataclass(frozen=True, slots=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    free: int  # bytes

    @classmethod
    def here(cls, dtype: str) -> Self:
        """`dtype` is the setting `model.dtype`."""
        device = get_device()
        return cls(device, _compute_dtype(dtype, device), free_bytes(device))

    @classmethod
    def given(cls, dtype: str, gib: float) -> Self:
        """An empty accelerator that need not exist, to plan for."""
        kind = torch.float32 if dtype == "float32" else torch.bfloat16
        return cls(torch.device("cuda"), kind, int(gib * 2**30))

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} on {self.device.type}"


def get_device() -> torch.device:
    name = get_device_name()
    return torch.device(name) if name == "cpu" else torch.device(name, get_device_id())


def share_host(processes: int, threads: int | None) -> None:
    """Use this process's part of the cores and of the host's memory."""
    global _processes_on_host
    _processes_on_host = processes
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    torch.set_num_threads(threads or max(cores // processes, 1))


def _compute_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        native = device.type == "npu" or (
            device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        return torch.bfloat16 if native else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate on `device`."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        return module.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    # psutil reports the host, but a container is killed at its own limit.
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        free = min(free, int(text) - psutil.Process().memory_info().rss * _processes_on_host)
    return max(free, 0) // _processes_on_host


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
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
