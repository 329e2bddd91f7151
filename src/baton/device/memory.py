"""Device memory: copies to and from the host, and what the allocators do with freed blocks."""

import ctypes
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from baton.device import get_device_id, get_device_name, set_device_id
from baton.support.aio import BackgroundLoop

# Options of glibc's mallopt.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -2, -3, -4, -8
_ARENA_TRIES = 64


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy to `device`, without waiting for its queued work as `torch.as_tensor` would."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], Any]:
    """Start a copy to the host. The result gives its list, and waits for no work queued later."""
    if tensor.is_cpu:
        return tensor.tolist
    copy = tensor.to("cpu", non_blocking=True)
    done = torch.get_device_module(tensor.device).current_stream(tensor.device).record_event()

    def read() -> Any:
        done.synchronize()
        return copy.tolist()

    return read


class CpuOffloader:
    """Moves tensors' memory to the host and back, leaving the tensors and their views in place."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._on_host = [
            torch.empty(s.nbytes(), dtype=torch.uint8, pin_memory=s.device.type != "cpu")
            for s in self._storages
        ]
        self._is_parked = False

    def park(self) -> None:
        """Offload. Until `fetch`, nothing may read the tensors."""
        if not self._is_parked:
            for storage, host in zip(self._storages, self._on_host, strict=True):
                host.untyped_storage().copy_(storage)
                storage.resize_(0)
        self._is_parked = True

    def fetch(self) -> None:
        if self._is_parked:
            for storage, host in zip(self._storages, self._on_host, strict=True):
                storage.resize_(host.nbytes)
                storage.copy_(host.untyped_storage())
        self._is_parked = False


def is_out_of_memory(error: BaseException) -> bool:
    # The host allocator has no error type of its own.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate" in str(error)


def release_memory(device: torch.device) -> None:
    """Hand back what one phase has freed, so that the next can allocate it in other sizes."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """Have glibc keep freed tensors' memory, as an accelerator's allocator does.

    By default it hands large blocks back at once, and each phase of a step then takes a page
    fault for every 4 KiB that it touches.
    """
    if device.type != "cpu" or not (libc := _glibc()):
        yield
        return
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    libc.mallopt(_TOP_PAD, 2**26)  # or any arena but the main one would unmap its empty heaps
    try:
        yield
    finally:  # to the values that glibc settles on by itself
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.mallopt(_TOP_PAD, 2**17)
        libc.malloc_trim(0)


def start_device_thread(name: str) -> BackgroundLoop:
    """A thread for model work, with the caller's current device and number of CPU threads.

    On a CPU it allocates from glibc's main arena if it can: the others map each block of over
    64 MiB anew, whatever `reusing_memory` asks for.
    """
    index, threads = get_device_id(), torch.get_num_threads()
    libc = _glibc() if get_device_name() == "cpu" else None

    async def prepare() -> bool:
        set_device_id(index)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return not libc or _has_main_arena(libc)

    if libc:  # from now on, new threads are given the existing arenas in turn
        libc.mallopt(_ARENA_MAX, 1)
    with ExitStack() as rejected:  # kept meanwhile, or the next thread would inherit their arenas
        for _ in range(_ARENA_TRIES):
            thread = BackgroundLoop(name)
            if thread.run_sync(prepare()):
                return thread
            rejected.callback(thread.close)
        thread = BackgroundLoop(name)
    thread.run_sync(prepare())
    return thread


def _has_main_arena(libc: Any) -> bool:
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    block = libc.malloc(4096)
    libc.free(ctypes.c_void_p(block))
    return block < libc.sbrk(0)  # only that arena lies below the program break


@cache
def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
