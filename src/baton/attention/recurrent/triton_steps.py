"""A decoding step in Triton, which reads and writes each state once, where it lies."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from baton.attention import triton_plans
from baton.attention.interface import power_of_two
from baton.attention.recurrent.chunked import GatheredSteps
from baton.attention.recurrent.interface import NORM_EPSILON, ScanInputs

_COLUMNS = 32  # of a state, for one program. No column depends on another.


@triton.jit
def scan_step(
    queries: tensor, keys: tensor, values: tensor, decays: tensor, betas: tensor, outputs: tensor,
    pool: tensor, slots: tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, IS_DELTA: tl.constexpr, EPSILON: tl.constexpr, M: tl.constexpr,
    N: tl.constexpr,
) -> None:  # fmt: skip
    """The grid has each head of each token, and then blocks of N columns."""
    own = tl.program_id(0)
    rows, columns = tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    at = own // GROUP * KEYS + rows
    query = tl.load(queries + at, mask=rows < KEYS, other=0.0).to(tl.float32)
    key = tl.load(keys + at, mask=rows < KEYS, other=0.0).to(tl.float32)
    at = own * VALUES + columns
    change = tl.load(values + at, mask=columns < VALUES, other=0.0).to(tl.float32)
    head = tl.load(slots + own // HEADS) * HEADS + own % HEADS
    where = pool + (head * KEYS + rows[:, None]) * VALUES + columns[None, :]
    exists = (rows < KEYS)[:, None] & (columns < VALUES)[None, :]
    state = tl.load(where, mask=exists, other=0.0) * tl.exp(tl.load(decays + own))
    if IS_DELTA:
        query *= tl.rsqrt((tl.sum(query * query, 0) + EPSILON) * KEYS)
        key *= tl.rsqrt(tl.sum(key * key, 0) + EPSILON)
        change = (change - tl.sum(state * key[:, None], 0)) * tl.load(betas + own).to(tl.float32)
    state += key[:, None] * change[None, :]
    tl.store(where, state, mask=exists)
    output = tl.sum(state * query[:, None], 0)
    tl.store(outputs + at, output.to(outputs.dtype.element_ty), mask=columns < VALUES)


class TritonSteps(GatheredSteps):
    def scan(self, pool: Tensor, inputs: ScanInputs) -> Tensor:
        is_delta, (_, heads, keys, values) = inputs.beta is not None, pool.shape
        tensors = [(inputs.decay if part is None else part).contiguous() for part in inputs]
        output = torch.empty_like(tensors[2])
        triton_plans.launch(
            scan_step, (len(output) * heads, -(-values // _COLUMNS)), *tensors, output, pool,
            self._slots.contiguous(), HEADS=heads, GROUP=heads // inputs.key.shape[1], KEYS=keys,
            VALUES=values, IS_DELTA=is_delta, EPSILON=NORM_EPSILON, M=power_of_two(keys),
            N=_COLUMNS, num_warps=4,
        )  # fmt: skip
        return output
