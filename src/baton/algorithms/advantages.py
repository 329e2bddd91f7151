"""From rewards to advantages. Each function gets the arguments that it names.

One that names `groups` sees the whole step, and any other sees one group at a time. Per-token
tensors are [responses, tokens] and hold sampled tokens only, with zeros after a response's end.
So that a step is never padded, one that `is_whitened` sees any responses of similar length, and
leaves the `whitening` over the step's tokens to its caller.

A group of one has nothing to be compared with, and gets 0.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.errors import RewardError, suggestion


def grpo(rewards: Tensor, *, divide_by_std: bool = True) -> Tensor:
    """(r - mean) / (std + 1e-6), with the unbiased standard deviation."""
    centred = _centred(rewards)
    return centred / (rewards.std() + 1e-6) if divide_by_std and centred.any() else centred


def grpo_passk(rewards: Tensor, *, divide_by_std: bool = True) -> Tensor:
    """The best response gets its lead over the second, and all others 0."""
    lead = torch.zeros_like(rewards)
    if len(rewards) > 1:
        (best, second), (place, _) = rewards.topk(2)
        lead[place] = (best - second) / (rewards.std() + 1e-6 if divide_by_std else 1)
    return lead


def rloo(rewards: Tensor) -> Tensor:
    """r minus the mean of the others."""
    return _centred(rewards) * len(rewards) / max(len(rewards) - 1, 1)


def opo(rewards: Tensor, lengths: Tensor) -> Tensor:
    """r minus the mean in which each response weighs as its length."""
    centred = _centred(rewards)
    return centred - (lengths * centred).sum() / lengths.sum()


def gpg(rewards: Tensor, groups: Tensor) -> Tensor:
    """r - mean, divided by the share of the step's rewards that are not 0."""
    return _by_group(_centred, rewards, groups) * len(rewards) / max(int((rewards != 0).sum()), 1)


def reinforce_plus_plus(token_rewards: Tensor, *, gamma: float) -> Tensor:
    """Discounted returns."""
    return discounted(token_rewards, gamma)


def reinforce_plus_plus_baseline(rewards: Tensor, lengths: Tensor, groups: Tensor) -> Tensor:
    """r - mean, standardised over the step's tokens."""
    return whitened(_by_group(_centred, rewards, groups), lengths)


def remax(token_rewards: Tensor, greedy_rewards: Tensor) -> Tensor:
    """Returns minus the reward of the prompt's greedy response."""
    return discounted(token_rewards, 1) - greedy_rewards[:, None]


def gdpo(
    extras: Mapping[str, Tensor],
    lengths: Tensor,
    groups: Tensor,
    *,
    weights: Mapping[str, float],
    divide_by_std: bool = True,
) -> Tensor:
    """The weighted sum of `grpo` on each part of the reward, standardised over the step's tokens.

    A response that lacks a part, which is NaN there, has no share in that part's baseline.
    """
    total = torch.zeros_like(lengths)
    for name, weight in weights.items():
        has = ~part_of(extras, name).isnan()
        total[has] += weight * _by_group(
            lambda part: grpo(part, divide_by_std=divide_by_std), extras[name][has], groups[has]
        )
    return whitened(total, lengths)


def part_of(extras: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in extras:
        raise RewardError(
            f"gdpo weighs {name}, which no reward of this step has.{suggestion(name, extras)} "
            f"Give algorithm.advantage_kwargs.weights for some of: {', '.join(extras)}."
        )
    return extras[name]


def gae(
    token_rewards: Tensor, values: Tensor, *, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Generalised advantages, and the critic's targets."""
    following = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = discounted(token_rewards + gamma * following - values, gamma * lam)
    return advantages, advantages + values


def optimal_token_baseline(token_rewards: Tensor, energies: Tensor, mask: Tensor) -> Tensor:
    """Returns minus the group's mean return at that position, weighted by gradient energy so far.

    The baseline is 0 where only one response is left.
    """
    if len(mask) == 1:
        return torch.zeros_like(mask)
    returns, weights = discounted(token_rewards, 1), energies.cumsum(1) * mask
    baseline = (returns * weights).sum(0) / (weights.sum(0) + 1e-8)
    return returns - baseline * (mask.sum(0) > 1)


def overlong_penalty(lengths: Tensor, limit: int, share: float, factor: float) -> Tensor:
    """DAPO's: it grows from 0 to `factor` over the last `share` of the `limit`."""
    return factor * ((lengths / limit - (1 - share)) / share).clamp(min=0)


def is_whitened(function: Callable[..., Any]) -> bool:
    return any(getattr(function, "func", function) is own for own in (gae, reinforce_plus_plus))


def whitening(rows: Sequence[np.ndarray]) -> tuple[float, float]:
    """What to subtract and then multiply by, for mean 0 and unbiased variance 1 over all rows."""
    if min(row.min() for row in rows) == max(row.max() for row in rows):
        return 0.0, 0.0
    total = sum(map(len, rows))
    mean = sum(row.sum() for row in rows) / total
    return mean, (sum(np.square(row - mean).sum() for row in rows) / (total - 1) + 1e-8) ** -0.5


def _centred(rewards: Tensor) -> Tensor:
    """Exactly 0 without spread, where a later division would magnify the mean's rounding."""
    return torch.zeros_like(rewards) if rewards.min() == rewards.max() else rewards - rewards.mean()


def _by_group(function: Callable[[Tensor], Tensor], values: Tensor, groups: Tensor) -> Tensor:
    result = torch.empty_like(values)
    for places in groups.argsort(stable=True).split(groups.unique(return_counts=True)[1].tolist()):
        result[places] = function(values[places])
    return result


def discounted(terms: Tensor, factor: float) -> Tensor:
    """Each position's sum of the terms from there on."""
    if factor == 1:
        return terms.flip(1).cumsum(1).flip(1)
    sums, reach = terms.clone(), 1
    while reach < sums.shape[1]:  # each sum has `reach` terms so far
        sums[:, :-reach] += factor**reach * sums[:, reach:]
        reach *= 2
    return sums


def whitened(values: Tensor, counts: Tensor) -> Tensor:
    """Mean 0 and unbiased variance 1, where each value stands for `counts` tokens."""
    present, total = values[counts > 0], counts.sum()
    if present.min() == present.max():
        return torch.zeros_like(values)
    centred = values - (values * counts).sum() / total
    return centred / ((centred.square() * counts).sum() / (total - 1) + 1e-8).sqrt()


ADVANTAGES: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(gae, gdpo, gpg, grpo, grpo_passk, opo, optimal_token_baseline, remax, rloo),
        *(reinforce_plus_plus, reinforce_plus_plus_baseline),
    )
}
# It leaves out the tokens that were not sampled, which no function here ever sees.
ADVANTAGES["tir_optimal_token_baseline"] = optimal_token_baseline
