"""From rewards to advantages."""

import torch
from torch import Tensor


def grpo(rewards: Tensor) -> Tensor:
    """(r - mean) / (std + 1e-6) over one group, with the unbiased standard deviation.

    A group with no spread gets exactly 0, where the formula would magnify the mean's rounding. So
    does a group of one, which has nothing to be compared with.
    """
    if rewards.min() == rewards.max():
        return torch.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6)
