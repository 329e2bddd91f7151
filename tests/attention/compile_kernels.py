"""Compile what the plans launch for a GPU that need not exist, and print each kernel's needs.

python compile_kernels.py 90 bfloat16 64 128
"""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from baton.attention import DecodeRows, LayerShape, Run, Scoring, triton_plans
from baton.attention.recurrent.interface import ScanInputs
from baton.attention.recurrent.triton_steps import TritonSteps

TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32"}
TYPES |= {torch.int64: "*i64", int: "i32", float: "fp32"}


def compile_launch(kernel, grid, *arguments, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    constants = {p.name: given[p.name] for p in kernel.params if p.is_constexpr}
    signature = {
        name: "constexpr" if name in constants else TYPES[getattr(value, "dtype", type(value))]
        for name in kernel.arg_names
        for value in [given[name]]
    }
    # As in a launch. Loads are pipelined through shared memory only if known to be aligned.
    pointers = [n for n, kind in enumerate(signature.values()) if kind.startswith("*")]
    aligned = {(n,): [["tt.divisibility", 16]] for n in pointers}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    needs = {"kernel": kernel.__name__, "size": size, "shared": compiled.metadata.shared}
    print(json.dumps(needs | {"matrix units": "mma" in compiled.asm["ptx"]}), flush=True)


capability, dtype, device = int(sys.argv[1]), getattr(torch, sys.argv[2]), torch.device("cpu")
triton_plans.launch = compile_launch
for size in map(int, sys.argv[3:]):
    scoring = Scoring(0.1, 4096, 50.0 if size == 256 else None)  # as Gemma 2 has
    heads = (128, 1) if size == 576 else (8, 2)  # DeepSeek-V3's latent
    query, key = (torch.zeros(1, count, size, dtype=dtype) for count in heads)
    sinks = torch.zeros(8) if size == 64 else None  # as gpt-oss has
    tree = triton_plans.TritonTree([Run(np.arange(1), 1)], device)
    results = tree.forward(query, key, key, scoring)
    if size != 576:  # which only the sampler has
        tree.backward(query, (query, key, key, *results), scoring)
    rows = DecodeRows(*np.zeros((4, 1), int))
    decode = triton_plans.TritonDecode(rows, 1, [LayerShape(*heads, size, dtype, scoring)])
    table = torch.zeros(1, 16, dtype=torch.int32)
    decode(table, list(map(torch.from_numpy, decode.arrays)), query, key, key, scoring, sinks)
    if size == 128:
        inputs = ScanInputs(key, key, query, torch.zeros(1, 8), query[..., 0])
        TritonSteps(torch.tensor([0])).scan(torch.zeros(1, 8, size, size), inputs)
