"""The device at hand: its dtype, its free memory, and every size that is tuned to its kind."""

import ctypes
import math
import os
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import psutil
import torch

from baton.device import environment, get_device_id, get_device_name

_processes_on_host = 1


@dataclass(frozen=True, slots=True)
class Hardware:
    """A device, with the dtype to compute in and its free memory."""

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


def end_idle_threads() -> None:
    """End the calling thread's OpenMP threads, until it next needs them.

    While OpenMP has more threads than cores, they sleep between operations, and another thread's
    small operations take twice as long.
    """
    if os.name == "posix" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(1)  # omp_pause_soft


def _compute_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        native = device.type == "npu" or (
            device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        return torch.bfloat16 if native else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def free_bytes(device: torch.device, neighbours: int = 1) -> int:
    """What this process could still allocate on `device`, as one of at least so many on a host."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        return module.mem_get_info(device)[0] + cached
    free, processes = psutil.virtual_memory().available, max(_processes_on_host, neighbours)
    # psutil reports the host, but a container is killed at its own limit.
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        free = min(free, int(text) - psutil.Process().memory_info().rss * processes)
    return max(free, 0) // processes


@dataclass(frozen=True, slots=True)
class Tuning:
    """Sizes at which a kind of device is efficient. They change speed and memory, never results."""

    micro_batch_tokens: int  # more would not be faster
    chunk_tokens: int  # the fewest that are worth a pass while other groups still generate
    tile_queries: int  # tokens in one call of the reference's attention
    tile_keys: int  # that such a call attends to without a mask
    head_chunk: int  # logits that exist at once
    softmax_block: int  # logits that one pass of element-wise work covers
    decode_rows: int  # responses decoded together
    draft_rows: int  # rows that cost little more than one, so that drafts may fill them
    replays_decoding: bool  # whether launching kernels costs more than padding to fixed shapes
    runs_ahead: bool  # whether a pass is queued before the last one's tokens have been read
    transposed_rows: range  # row counts at which W @ x.T beats x @ W.T
    memory_share: float  # of the free memory, what one phase may take

    def head_bytes(self, logits: float = math.inf) -> int:
        """What the output head holds: a chunk of float32 logits, and two blocks made from it."""
        return int(4 * min(self.head_chunk, logits) + 8 * min(self.softmax_block, logits))


_CPU = Tuning(
    micro_batch_tokens=2048,
    chunk_tokens=192,
    tile_queries=128,
    tile_keys=2**11,
    head_chunk=2**25,
    softmax_block=2**19,
    decode_rows=64,
    draft_rows=8,
    replays_decoding=False,
    runs_ahead=False,
    transposed_rows=range(2, 129),
    memory_share=0.5,
)
_ACCELERATOR = Tuning(
    micro_batch_tokens=16384,
    chunk_tokens=4096,
    tile_queries=1024,
    tile_keys=2**11,
    head_chunk=2**27,
    softmax_block=2**27,
    decode_rows=512,
    draft_rows=0,  # a pass with drafts is not recorded, and would cost several that are
    replays_decoding=True,
    runs_ahead=True,
    transposed_rows=range(0),
    memory_share=0.7,
)


def tuning(device: torch.device) -> Tuning:
    return _CPU if device.type == "cpu" else _ACCELERATOR


def accelerator_group(store: Any, rank: int, world_size: int, timeout: timedelta) -> Any:
    """An NCCL or HCCL process group that torch.distributed's own registry knows nothing of."""
    if get_device_name() == "npu":
        cls = import_module("torch_npu._C._distributed_c10d").ProcessGroupHCCL
        variable, value = "HCCL_ASYNC_ERROR_HANDLING", "0"
    else:
        cls = import_module("torch.distributed").ProcessGroupNCCL
        variable, value = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"  # clean up only
    options = cls.Options()
    options._timeout = timeout
    # By default the group's watchdog ends this process when another member dies.
    with environment({variable: value}):
        return cls(store, rank, world_size, options)
