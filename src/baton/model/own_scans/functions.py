"""transformers' functions for recurrent layers, with its own arguments, on baton's recurrences.

One that returns `NotImplemented` leaves the call to transformers.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from baton.attention import Kernels
from baton.attention.recurrent.chunked import ChunkedSegments
from baton.attention.recurrent.interface import (
    DISCARDED,
    FIRST_SLOT,
    NORM_EPSILON,
    ZEROS,
    Convolution,
    RecurrentShape,
    ScanInputs,
    SegmentPlan,
)
from baton.model.own_scans.selective import library, selective_scan

_SILU = ("silu", "swish")
_CHUNK = 8  # where each number of a key has its own decay, a token's work grows with this


class Caller(NamedTuple):
    """The layer that is at work."""

    mixer: Any
    plan: type[SegmentPlan]
    is_cpu: bool
    is_compiled: bool


CALLER: ContextVar[Caller | None] = ContextVar("caller", default=None)


@cache
def backend(setting: str, device: torch.device) -> tuple[type[SegmentPlan], bool, bool]:
    """The rest of a `Caller`, for the setting `model.kernels`."""
    if device.type != "cpu":
        return ChunkedSegments, False, False
    shapes = tuple((RecurrentShape(24, 4, 4, 2, 8, 12, d), torch.float32) for d in (False, True))
    plan = Kernels(setting, device, (), shapes).segments
    return plan, True, setting == "auto" and bool(library())


def _caller() -> Caller:
    caller = CALLER.get()
    assert caller
    return caller


def _plan(like: Tensor, sources: Any = ZEROS, targets: Any = DISCARDED) -> SegmentPlan:
    """Each of the rows of `like`, [rows, tokens, ...], is a segment."""
    starts = np.arange(len(like)) * like.shape[1]
    columns = np.broadcast_arrays(starts, starts + like.shape[1], sources, targets)
    return _caller().plan(np.column_stack(columns), like.device)


def _scan(parts: list[Tensor], initial: Tensor | None, keeps: bool) -> tuple[Tensor, Tensor]:
    """`parts` are `ScanInputs` by row. Gives the outputs, and the last states if it `keeps` any."""
    rows, tokens, heads, values = parts[2].shape
    shape, slots = (heads, parts[1].shape[-1], values), FIRST_SLOT + np.arange(rows)
    pool = parts[3].new_zeros(FIRST_SLOT + rows * keeps, *shape)
    plan = _plan(
        parts[2], ZEROS if initial is None else slots + rows * keeps, slots if keeps else DISCARDED
    )
    pool = pool if initial is None else torch.cat([pool, initial.float()])
    output = plan.scan(pool, ScanInputs(*(part.flatten(0, 1) for part in parts)))
    return output.unflatten(0, (rows, tokens)), pool[FIRST_SLOT : FIRST_SLOT + rows]


def _is_packed(options: dict[str, Any]) -> bool:
    return options.get("seq_idx") is not None or options.get("cu_seqlens") is not None


def convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Any:
    rows, (channels, taps) = hidden_states.mT, weight.shape
    is_usual = dilation == 1 and taps > 1 and activation in (None, *_SILU)
    if not (is_usual and _caller().is_compiled) or _is_packed(kwargs):
        return NotImplemented
    pool = rows.new_zeros(FIRST_SLOT, taps - 1, channels, dtype=torch.float32)
    layer = Convolution(weight, bias, activation in _SILU)
    return _plan(rows).convolve(pool, rows.flatten(0, 1), layer).view(rows.shape).mT


def convolve_step(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    taps = weight.shape[1]
    if (
        hidden_states.shape[2] > 1
        or conv_state.shape[2] != taps
        or activation not in (None, *_SILU)
    ):
        return NotImplemented
    # A row's states in one run, as a copy of a few numbers at a time is slow.
    conv_state.copy_(conv_state.flatten(1).roll(-1, 1).view(conv_state.shape))
    conv_state[:, :, -1:] = hidden_states
    output = (conv_state.float() * weight) @ weight.new_ones(taps, dtype=torch.float32)
    output = output if bias is None else output + bias
    return (F.silu(output) if activation else output)[:, :, None].to(hidden_states.dtype)


def mamba(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **kwargs: Any,
) -> Any:
    if _is_packed(kwargs):
        return NotImplemented
    inputs, steps, writes, reads = (each.mT.float() for each in (hidden_states, dt, B, C))
    steps = steps if delta_bias is None else steps + delta_bias
    steps = F.softplus(steps) if delta_softplus else steps
    first = inputs.new_zeros(len(inputs), *A.T.shape)
    if (initial := kwargs.get("initial")) is not None:
        first.copy_(initial.mT)
    parts = steps, steps * inputs, writes, reads, A.T.float(), first
    output, state = selective_scan(*parts, is_compiled=_caller().is_compiled)
    output = output if D is None else output + inputs * D
    output = (output if z is None else output * F.silu(z.mT)).mT.to(hidden_states.dtype)
    return (output, state.mT.contiguous()) if return_last_state else output


def mamba_from_cache(
    module: Any,
    hidden_states: Tensor,
    time_step: Tensor,
    B: Tensor,
    C: Tensor,
    gate: Tensor,
    cache: Any,
    **kwargs: Any,
) -> Any:
    """For more than one token, transformers' own starts from zeros whatever the cache has."""
    initial = None if cache is None else cache.get_recurrent_state(module.layer_idx, state_idx=0)
    if initial is None or hidden_states.shape[-1] == 1:
        return NotImplemented
    given = hidden_states, time_step, -module.A_log.float().exp(), B.mT, C.mT, module.D, gate
    output, state = mamba(*given, module.dt_proj.bias, True, True, initial=initial)
    cache.update_recurrent_state(state, module.layer_idx)
    return output


def mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    **kwargs: Any,
) -> Any:
    if _is_packed(kwargs) or kwargs.get("z") is not None:
        return NotImplemented
    steps, values = _steps(dt, dt_bias, dt_softplus, dt_limit), hidden_states.float()
    initial = None if initial_states is None else initial_states.mT
    parts = [C, B, values * steps[..., None], steps * A]
    output, state = _scan(parts, initial, return_final_states)
    output = output if D is None else output + values * D[:, None]
    return (output, state.mT.contiguous()) if return_final_states else output


def mamba2_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """transformers' own forgets the limits on a step, which its whole pass has."""
    is_by_head = not any(A.stride()[1:]) and not dt.stride(2)
    if z is not None or not (is_by_head and state.is_contiguous() and state.dtype == torch.float32):
        return NotImplemented
    limits = getattr(_caller().mixer, "time_step_limit", (0.0, float("inf")))
    steps = _steps(dt[..., :1], None if dt_bias is None else dt_bias[:, :1], dt_softplus, limits)
    values, groups = hidden_states.float(), B.shape[1]
    state.mul_((steps * A[:, :1, 0]).exp()[..., None])
    by_group = state.view(-1, state[0].numel() // groups // B.shape[2], B.shape[2])
    change = (values * steps).reshape(len(by_group), -1, 1)
    by_group.addcmul_(change, B.float().flatten(0, 1)[:, None])
    output = torch.bmm(C.float().flatten(0, 1)[:, None], by_group.mT).view(values.shape)
    return (output if D is None else output + values * D).to(hidden_states.dtype)


def _steps(dt: Tensor, bias: Tensor | None, softplus: bool, limits: tuple[float, float]) -> Tensor:
    steps = dt.float() if bias is None else dt.float() + bias
    return (F.softplus(steps) if softplus else steps).clamp(*limits)


def delta(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Any:
    if _is_packed(kwargs) or not use_qk_l2norm_in_kernel:
        return NotImplemented
    parts = [query, key, value, g.float(), beta]
    if g.ndim == 3:
        output, state = _scan(parts, initial_state, output_final_state)
    else:
        initial = None if initial_state is None else initial_state.clone()  # a cache overwrites it
        output, state = checkpoint(_delta_by_channel, initial, *parts, use_reentrant=False)
    return output.to(query.dtype), state if output_final_state else None


def delta_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Any:
    is_usual = query.shape[1:3] == (1, value.shape[2]) and use_qk_l2norm_in_kernel
    if initial_state is None or not is_usual or _is_packed(kwargs):
        return NotImplemented
    reading, writing = (_unit(each).transpose(1, 2) for each in (query, key))
    state = initial_state * g.float().exp().reshape(*initial_state.shape[:2], -1, 1)
    change = (value.transpose(1, 2) - writing @ state) * beta.mT[..., None]
    output = reading @ state.addcmul_(writing.mT, change) * key.shape[-1] ** -0.5
    return output.transpose(1, 2).to(query.dtype), state if output_final_state else None


def _unit(rows: Tensor) -> Tensor:
    rows = rows.float()
    return rows * (rows.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()


def _delta_by_channel(state: Tensor | None, *parts: Tensor) -> tuple[Tensor, Tensor]:
    """Kimi's delta rule, in which each row of a state decays at its own rate."""
    rows, tokens, heads, size = parts[1].shape

    def in_chunks(part: Tensor) -> Tensor:
        """[chunks, rows, heads, tokens, ...]. Zeros fill the last one, and change no state."""
        padded = F.pad(part.float(), (0, 0, 0, 0, 0, -tokens % _CHUNK))
        return padded.unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4).contiguous()

    query, key = in_chunks(_unit(parts[0]) * size**-0.5), in_chunks(_unit(parts[1]))
    value, decay, beta = map(in_chunks, (*parts[2:4], parts[4][..., None]))
    decay = decay.cumsum(3)
    # Each key as each token of its chunk sees it. The scores of later ones are left out below.
    seen = (decay[..., None, :] - decay[..., None, :, :]).clamp(max=0).exp() * key[..., None, :, :]
    scores, system = (torch.stack([query, key], -2) @ seen.mT).unbind(-2)
    since_start = decay.exp()
    sides = beta * torch.cat([value, key * since_start], -1)
    solved = torch.linalg.solve_triangular(beta * system, sides, upper=False, unitriangular=True)
    terms = [*solved.split([value.shape[-1], size], -1), query * since_start, scores.tril()]
    terms += [seen[..., -1, :, :].mT, since_start[..., -1, :, None]]
    state = value.new_zeros(rows, heads, size, value.shape[-1]) if state is None else state.float()
    outputs = []
    for change, forgetting, reading, weights, writing, kept in zip(*terms, strict=True):
        change = change - forgetting @ state
        outputs.append(reading @ state + weights @ change)
        state = kept * state + writing @ change
    return torch.cat(outputs, 2)[:, :, :tokens].transpose(1, 2).contiguous(), state


# By transformers' name, each with the package that has its fused kernel.
REPLACEMENTS: dict[str, tuple[Callable[..., Any], str]] = {
    "causal_conv1d_fn": (convolve, "causal_conv1d"),
    "causal_conv1d_update": (convolve_step, "causal_conv1d"),
    "mamba_selective_scan": (mamba, "mamba_ssm"),
    "mamba_scan_forward": (mamba_from_cache, "mamba_ssm"),
    "mamba2_chunk_scan": (mamba2, "mamba_ssm"),
    "mamba2_selective_state_update": (mamba2_step, "mamba_ssm"),
    "torch_chunk_gated_delta_rule": (delta, "fla"),
    "torch_recurrent_gated_delta_rule": (delta_step, "fla"),
    "chunk_kimi_delta_attention": (delta, "fla"),
    "recurrent_kimi_delta_attention": (delta_step, "fla"),
}
