"""What verl makes of a group advantage where a prompt has one response: its baseline is 0."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from baton.algorithms import advantages
from baton.algorithms.advantages import discounted, part_of, whitened


def reward(rewards: Tensor) -> Tensor:
    return rewards


def grpo(rewards: Tensor, *, divide_by_std: bool = True) -> Tensor:
    """The deviation counts as 1."""
    return rewards / (1 + 1e-6) if divide_by_std else rewards


def gpg(rewards: Tensor, groups: Tensor) -> Tensor:
    return rewards * len(groups) / max(int((rewards != 0).sum()), 1)


def reinforce_plus_plus_baseline(rewards: Tensor, lengths: Tensor, groups: Tensor) -> Tensor:
    return whitened(rewards, lengths)


def gdpo(
    extras: Mapping[str, Tensor],
    lengths: Tensor,
    groups: Tensor,
    *,
    weights: Mapping[str, float],
    divide_by_std: bool = True,
) -> Tensor:
    total = torch.zeros_like(lengths)
    for name, weight in weights.items():
        total += weight * grpo(part_of(extras, name).nan_to_num(), divide_by_std=divide_by_std)
    return whitened(total, lengths)


def returns(token_rewards: Tensor) -> Tensor:
    return discounted(token_rewards, 1)


# By the function that each stands in for. verl has none for `grpo_passk`.
STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    advantages.gdpo: gdpo,
    advantages.gpg: gpg,
    advantages.grpo: grpo,
    advantages.opo: reward,
    advantages.optimal_token_baseline: returns,
    advantages.reinforce_plus_plus_baseline: reinforce_plus_plus_baseline,
    advantages.rloo: reward,
}
