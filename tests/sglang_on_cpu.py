"""What SGLang's wheel, which is built for CUDA, lacks on a CPU.

`make test-sglang` has the engine's processes import this as they start, and no others.
"""

import enum
import gc
import os
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"  # two ranks need it, but only AMX binds to it
os.environ["TORCH_COMPILE_DISABLE"] = "1"
# Collecting is much of the time of its imports, and of each flush of its cache.
gc.disable()
gc.collect = lambda generation=2: 0


class Hollow:
    """Packages whose builds need CUDA. SGLang imports them, but its torch layers call none."""

    def find_spec(name, *_):
        if name.partition(".")[0] in ("sgl_kernel", "torchvision"):
            return ModuleSpec(name, Hollow, is_package=True)

    def create_module(spec):
        modes = enum.Enum("Mode", "NEAREST NEAREST_EXACT BILINEAR BICUBIC BOX HAMMING LANCZOS")
        return MagicMock(__path__=[], __spec__=spec, __version__="0.28.0", InterpolationMode=modes)

    def exec_module(module):
        if module.__spec__.name == "sgl_kernel":
            add_kernels()


def add_kernels():
    import numpy as np
    import torch

    # It pins the memory that holds the choices of experts.
    torch.cuda.cudart = lambda: MagicMock(**{"cudaHostRegister.return_value": 0})

    # The one kernel without a torch form: 32 random bits for a seed, a position and a token.
    @torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
    def _(seeds: torch.Tensor, positions: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        rows = zip(seeds.tolist(), positions.tolist(), strict=True)
        bits = [np.random.default_rng(row).integers(2**32, size=len(tokens)) for row in rows]
        return torch.from_numpy(np.stack(bits)).to(torch.uint32)


sys.meta_path.append(Hollow)
