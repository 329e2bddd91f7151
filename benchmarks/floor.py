"""The least time that a step could take here, from measured matrix and memory speed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from baton.device.hardware import get_device
from baton.device.kernels import has_onednn


@dataclass(frozen=True)
class Machine:
    flops: float  # of a large matrix product by the fastest library, per second
    bytes: float  # read from memory, per second


def _best_seconds(work: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        work().flatten()[0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return min(times)


def measure(dtype: torch.dtype) -> Machine:
    device = get_device()
    size = 2048 if device.type == "cpu" else 8192
    square = torch.randn(size, size, device=device, dtype=dtype)
    long = torch.ones(2**28, device=device)
    ways = [square.matmul]
    if has_onednn(device, dtype):
        packed = torch.ops.mkldnn._reorder_linear_weight(square, size)
        ways.append(lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""))
    return Machine(
        flops=2 * size**3 / min(_best_seconds(partial(way, square)) for way in ways),
        bytes=long.nbytes / _best_seconds(long.sum),
    )


def peak_device_gib() -> float | None:
    if get_device().type == "cpu":
        return None
    return round(torch.accelerator.max_memory_allocated() / 2**30, 2)


def floor_seconds(
    machine: Machine, path: str, dtype: torch.dtype, steps: list[dict]
) -> tuple[float, float]:
    """Seconds to generate and to update. Only the weights count: attention and the rest are free.

    A weight costs 2 operations a token forward and 4 backward. A decoding pass takes that or the
    time to read all weights, whichever is longer. AdamW reads 4 numbers a weight and writes 3.
    """
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))
    head, body = model.lm_head.weight.numel(), model.model.num_parameters(exclude_embeddings=True)
    read = dtype.itemsize * (body + head) / machine.bytes
    optimizer = 7 * 4 * (body + head) / machine.bytes
    generate = update = 0.0
    for step in steps:
        lengths = step["lengths"]
        generate += 2 * body * step["prompt_tokens"] / machine.flops
        for position in range(1, max(lengths)):
            rows = sum(length > position for length in lengths)
            generate += max(read, 2 * (body + head) * rows / machine.flops)
        update += 6 * (body * step["tree_tokens"] + head * sum(lengths)) / machine.flops + optimizer
    return generate, update
