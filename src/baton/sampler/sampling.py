"""Sample tokens from logits with keyed randomness, which depends on seed and position alone."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from baton.device.memory import upload
from baton.errors import DivergedError
from baton.records import Request

_BLOCK = 256
_FEW = 256  # tokens among which most cuts by top_p end
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def sample_tokens(
    logits: Tensor, requests: Sequence[Request], positions: Sequence[int]
) -> tuple[list[int], list[float]]:
    """A token for each row of float32 logits [rows, vocab], and its log-probability, uncut."""
    ids, logprobs = draw_tokens(logits, requests, positions).tolist()
    check_finite(sum(logprobs))
    return list(map(int, ids)), logprobs


def draw_tokens(logits: Tensor, requests: Sequence[Request], positions: Sequence[int]) -> Tensor:
    """The same as float64 on the device, [2, rows]. Only top-p without top-k waits for it."""
    device = logits.device
    temperatures = [request.temperature or 1.0 for request in requests]
    if any(temperature != 1 for temperature in temperatures):
        logits = logits / upload(temperatures, device)[:, None]
    probs = logits.softmax(-1)
    sums = _block_sums(probs)
    greedy = [request.temperature == 0 for request in requests]
    if all(greedy):
        tokens = logits.argmax(-1)
    else:
        seeds = [request.seed for request in requests]
        weights = _cut(probs, requests)
        blocks = sums if weights is probs else _block_sums(weights)
        tokens = _gumbel_max(weights, blocks, seeds, positions)
        if any(greedy):
            tokens = torch.where(upload(greedy, device), logits.argmax(-1), tokens)
    # On a CPU, softmax loses small terms of a vocabulary's sum, and its result adds up to over 1.
    logprobs = (probs.gather(1, tokens[:, None]).squeeze(1) / sums.sum(-1)).log()
    return torch.stack([tokens.double(), logprobs.double()])


def check_finite(logprob: float) -> None:
    if not math.isfinite(logprob):
        raise DivergedError(
            "The model's logits are not finite, so nothing can be sampled. Training has probably "
            "diverged: lower optim.lr, or set optim.max_grad_norm."
        )


def _cut(probs: Tensor, requests: Sequence[Request]) -> Tensor:
    """Keep the top k, then the fewest of those that hold top_p of their mass. Ties stay in."""
    width, device = probs.shape[1], probs.device
    top_k = [min(request.top_k or width, width) for request in requests]
    top_p = [request.top_p if request.top_p < 1 else torch.inf for request in requests]
    if min(top_k) == width and min(top_p) == torch.inf:
        return probs
    k, p = upload(top_k, device)[:, None], upload(top_p, device)[:, None]
    count = min(max(k if k < width else _FEW for k in top_k), width)
    # A sort of the vocabulary takes longer than a small model does, and few rows need one.
    lowest, is_open = _lowest_kept(probs, k, p, count)
    while max(top_k) == width > count and len(rows := is_open.nonzero()[:, 0]):
        count = min(16 * count, width)
        lowest[rows], is_open[rows] = _lowest_kept(probs[rows], k[rows], p[rows], count)
    return probs.masked_fill(probs < lowest, 0)


def _lowest_kept(probs: Tensor, k: Tensor, p: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's least kept probability among its `count` best, and whether those are too few."""
    best, has_k = probs.topk(count).values, k < probs.shape[1]
    in_k = torch.arange(count, device=probs.device) < k
    mass = best * in_k
    mass /= torch.where(has_k, mass.sum(-1, keepdim=True), 1)
    kept = (in_k & (mass.cumsum(-1) - mass < p)).sum(-1, keepdim=True)
    is_cut = has_k | p.isfinite()
    lowest = best.gather(1, (kept - 1).clamp(min=0)) * is_cut
    return lowest, (is_cut & ~has_k & (kept == count)).squeeze(1)


def _block_sums(weights: Tensor) -> Tensor:
    whole = weights.shape[1] // _BLOCK
    blocks, rest = weights[:, : whole * _BLOCK], weights[:, whole * _BLOCK :]
    sums = blocks.view(len(weights), whole, _BLOCK).sum(-1)
    return torch.cat([sums, rest.sum(-1, keepdim=True)], 1) if rest.numel() else sums


def _gumbel_max(
    weights: Tensor, sums: Tensor, seeds: Sequence[int], positions: Sequence[int]
) -> Tensor:
    """An exponential race (the Gumbel-max trick) among blocks of tokens, then within the winner.

    Two levels need hundreds of random numbers a row where one needs the whole vocabulary's. One
    number against the cumulative sum would do, but then rounding, which differs with the batch,
    would often move a choice to the neighbouring token. A race changes only on a near tie.
    """
    keys, width = upload([list(map(_signed, seeds)), positions], weights.device), weights.shape[1]
    waits = _exponentials(keys[0], keys[1], _BLOCK + sums.shape[1])
    block = (sums / waits[:, _BLOCK:]).argmax(-1, keepdim=True)
    ids = block * _BLOCK + torch.arange(_BLOCK, device=weights.device)
    inside = weights.gather(1, ids.clamp(max=width - 1)).masked_fill_(ids >= width, 0)
    tokens = block[:, 0] * _BLOCK + (inside / waits[:, :_BLOCK]).argmax(-1)
    return tokens.clamp_(max=width - 1)  # also after NaN, as the next pass may look it up


def _exponentials(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    """[rows, count] exponential variates, the same on every device: SplitMix64 over a counter."""
    keys = _mix(_mix(seeds) + positions * _GOLDEN)
    bits = _mix(keys[:, None] + torch.arange(1, count + 1, device=keys.device) * _GOLDEN)
    return -((_shift(bits, 12).double() + 0.5) * 2.0**-52).log().float()


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ _shift(bits, 31)


def _shift(bits: Tensor, places: int) -> Tensor:
    """A logical right shift: torch cannot shift unsigned numbers."""
    return (bits >> places) & ((1 << 64 - places) - 1)


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63
