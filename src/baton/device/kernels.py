"""Faster kernels than torch's defaults: oneDNN products, CUDA graphs, and C compiled on the spot.

What lies in a cache of compiled kernels is run, so no other user may be able to write there.
"""

import ctypes
import hashlib
import logging
import os
import platform
import re
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from baton.support.files import private_folder

logger = logging.getLogger(__name__)

_Recording = tuple[torch.cuda.CUDAGraph, Sequence[Tensor], Tensor]
_WAIT = "called a synchronizing CUDA operation"  # torch's warning
_FLAGS = ("-O2", "-march=native", "-fopenmp", "-shared", "-fPIC")
_TORCH_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_SMALL_PRODUCT = 2**22  # multiplications, which take less time than oneDNN needs for a new shape


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()


@cache
def _mkl_holds_back() -> bool:
    """Whether MKL leaves AVX-512 unused, as on AMD, and so reaches half of oneDNN's speed.

    This is not timed, since a resumed run must round as the first one did.
    """
    info = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and info.exists()
        and "AuthenticAMD" in info.read_text()
    )


def prefers_onednn(left: Tensor, right: Tensor) -> bool:
    """Whether oneDNN beats torch's own choice for `left @ right.T`: [m, k] and [n, k]."""
    return (
        has_onednn(left.device, left.dtype)
        and left.numel() * len(right) > _SMALL_PRODUCT
        and _mkl_holds_back()
    )


def onednn_linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, but not differentiable."""
    if not right.T.is_contiguous():  # other strides get an unoptimised kernel
        right = right.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")


class CudaGraphRunner:
    """Calls a function of tensors, as a CUDA graph for each set of shapes that comes twice.

    It may keep and overwrite the inputs. All else that the function reads or writes must stay where
    it is, and a result lasts only until the next call. Without CUDA, or where recording fails, the
    function is simply called. So it is for shapes at which it waits for the device, as a mixture's
    experts do for large batches on GPUs that have no grouped product.
    """

    def __init__(self, device: torch.device) -> None:
        self.failed = False
        self._device = device
        self._pool: Any = None
        self._recordings: dict[tuple[torch.Size, ...], _Recording | None] = {}
        self._waiting: set[tuple[torch.Size, ...]] = set()

    def __call__(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self._device.type == "cuda" and not self.failed:
            try:
                return self._replay(function, inputs)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.failed = True
                cause = str(error).splitlines()[0]
                logger.warning("Decoding goes on without CUDA graphs, more slowly: %s", cause)
        return function(*inputs)

    def clear(self) -> None:
        """Forget the recordings, because memory that they use is about to be freed."""
        self._recordings.clear()
        self._pool = None

    def _replay(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes in self._waiting:
            return function(*inputs)
        recording = self._recordings.get(shapes)
        if recording is None:
            if shapes not in self._recordings:
                self._recordings[shapes] = None
                output, has_waited = _rehearse(function, inputs)
                if has_waited:
                    if not self._waiting:
                        logger.warning(
                            "The model waits for the device at some batch sizes, which therefore "
                            "decode without CUDA graphs, more slowly."
                        )
                    self._waiting.add(shapes)
                return output
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                output = function(*inputs)
            self._pool = graph.pool()  # graphs run one at a time, so they can share memory
            recording = self._recordings[shapes] = graph, inputs, output
        graph, fixed_inputs, output = recording
        for fixed, tensor in zip(fixed_inputs, inputs, strict=True):
            fixed.copy_(tensor)
        graph.replay()
        return output


def _rehearse(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, bool]:
    """Load the kernels, and tell whether the function waits for the device, as no graph can."""
    mode, thread, show = torch.cuda.get_sync_debug_mode(), get_ident(), warnings.showwarning
    waits: set[int] = set()

    def note(message: Warning | str, *rest: Any) -> None:
        if _WAIT in str(message):
            waits.add(get_ident())
        else:
            show(message, *rest)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.filterwarnings("always", f".*{_WAIT}")
        warnings.showwarning = note  # type: ignore[assignment]
        # The mode holds for all threads, so "error" would fail a reward that uses the device.
        torch.cuda.set_sync_debug_mode("warn")
        try:
            output = function(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return output, thread in waits


@cache
def compiled(source: Path) -> ctypes.CDLL | None:
    """A C file as a library for this processor, built once for each user and kind of machine.

    None where there is no compiler that can do it, which is said once.
    """
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, str(source), "-lm"]
    try:
        if kept := _cache_path(source, command):
            if not _is_own(kept):
                with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
                    _build(command, Path(folder)).replace(kept)  # ranks may all do this at once
            return ctypes.CDLL(str(kept))
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.CDLL(str(_build(command, Path(folder))))
    except (OSError, subprocess.SubprocessError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[-1]
        _warn_of_compiler(cause.rstrip("."))
        return None


@cache
def _warn_of_compiler(cause: str) -> None:
    """Once, although each file fails."""
    logger.warning(
        "baton goes on without its compiled kernels, more slowly: %s. Install gcc, or set CC to a "
        "C compiler with OpenMP.",
        cause,
    )


def call_compiled(library: Any, name: str, *arguments: int | np.ndarray | Tensor) -> None:
    """Call a function of 64-bit words: numbers, addresses, and last the number of threads."""
    getattr(library, name)(*map(_word, (*arguments, torch.get_num_threads())))


def _word(value: int | np.ndarray | Tensor) -> ctypes.c_int64:
    if isinstance(value, Tensor):
        return ctypes.c_int64(value.data_ptr())
    return ctypes.c_int64(value if isinstance(value, int) else value.ctypes.data)


def float_word(number: float) -> int:
    """The bits of a C double, for a struct that is written as 64-bit words."""
    return int(np.float64(number).view(np.int64))


def close_torch_cache() -> None:
    """Make torch's cache of kernels private. It lies in /tmp, under a name that all know."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    default = default_cache_dir()
    if os.environ.get(_TORCH_CACHE, default) == default:  # torch sets the variable itself
        try:
            private_folder(Path(default))
        except OSError:
            os.environ[_TORCH_CACHE] = tempfile.mkdtemp(prefix="baton-kernels-")


def _is_own(library: Path) -> bool:
    """Whether only this user can write it. It may date from a time when its folder was open."""
    with suppress(FileNotFoundError):
        status = library.lstat()
        return status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return False


def _build(command: list[str], folder: Path) -> Path:
    library = folder / "library.so"
    subprocess.run(
        [*command, "-o", library], capture_output=True, text=True, check=True, timeout=120
    )
    library.chmod(0o700)
    return library


def _cache_path(source: Path, command: list[str]) -> Path | None:
    """The library's path in the cache, by processor: machines that share a home may differ."""
    try:
        found = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        caches.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = private_folder(caches / "baton")
    except (OSError, RuntimeError):
        return None
    if not found or not os.access(folder, os.W_OK):
        return None
    facts = [_with_includes(source), command[:-2], found[0], platform.libc_ver()]
    return folder / f"{source.stem}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.so"


def _with_includes(source: Path) -> str:
    text = source.read_text()
    return re.sub(r'#include "(.+)"', lambda name: _with_includes(source.parent / name[1]), text)


def use_exact_convolutions(device: torch.device, dtype: torch.dtype) -> None:
    """By default cuDNN keeps 10 of float32's 23 bits, as in a vision tower's first layer.

    The setting is the whole process's, since a backward pass reads it too.
    """
    if device.type == "cuda" and dtype == torch.float32:
        torch.backends.cudnn.allow_tf32 = False


def has_fused_norm(device: torch.device) -> bool:
    """Whether torch's `rms_norm` is one kernel there."""
    return device.type == "cuda"


def has_triton_target(device: torch.device) -> bool:
    """Whether Triton compiles for it."""
    return device.type == "cuda"


def has_flash_attention(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def attention_kernels() -> AbstractContextManager[None]:
    """SDPA's kernels, but not cuDNN's: it plans anew for each shape, and sequences have many."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )
