"""The least time that a step could take here, from measured matrix and memory speed."""

import time
from collections.abc import Callable, Iterable, Sequence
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
    machine: Machine, path: str, dtype: torch.dtype, steps: list[dict], attention: bool = True
) -> tuple[float, float]:
    """Seconds to generate and to update. Products and attention count, and the rest is free.

    A weight costs 2 operations a token forward and 4 backward. A number of a query costs 4 for each
    key that it sees forward, and 8 backward. A decoding pass takes that or the time to read all
    weights and keys once, whichever is longer. AdamW reads 4 numbers a weight and writes 3.
    """
    config = AutoConfig.from_pretrained(path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    head, body = model.lm_head.weight.numel(), model.model.num_parameters(exclude_embeddings=True)
    recurrent = getattr(config, "layer_types", []).count("linear_attention")
    width = attention * (config.num_hidden_layers - recurrent) * config.head_dim
    pair, key = 4 * width * config.num_attention_heads, 2 * width * config.num_key_value_heads
    optimizer = 7 * 4 * (body + head) / machine.bytes
    generate = update = 0.0
    for step in steps:
        lengths, prompts = step["lengths"], step["prompts"]
        tokens, pairs = step["prompt_tree"]
        generate += (2 * body * tokens + pair * pairs) / machine.flops
        for position in range(1, max(lengths)):
            rows = [tuple(p) for p, n in zip(prompts, lengths, strict=True) if n > position]
            live = tree_size(set(rows))[0] + position * len(rows)
            seen = sum(len(prompt) + position for prompt in rows)
            generate += max(
                dtype.itemsize * (body + head + key * live) / machine.bytes,
                (2 * (body + head) * len(rows) + pair * seen) / machine.flops,
            )
        tokens, pairs = step["tree"]
        update += (6 * (body * tokens + head * sum(lengths)) + 3 * pair * pairs) / machine.flops
        update += optimizer
    return generate, update


def tree_size(sequences: Iterable[Sequence[int]]) -> tuple[int, int]:
    """The tokens of their prefix tree, and its pairs of a query and a key."""
    nodes: dict[tuple[int, int], int] = {}
    pairs = 0
    for sequence in sequences:
        node = -1
        for seen, token in enumerate(sequence, 1):
            pairs += seen * ((node, token) not in nodes)
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes), pairs
