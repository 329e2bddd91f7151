"""From scored groups to what the learner takes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from baton.records import Example, Rollout

Advantage = Callable[[Tensor], Tensor]  # from one group's rewards


def with_advantages(group: Sequence[Rollout], advantage: Advantage) -> list[Rollout]:
    """A response whose reward failed gets none, and has no part in its siblings'."""
    rewards = [rollout.score.value for rollout in group if rollout.score.value is not None]
    if not rewards:
        return list(group)
    values = iter(advantage(torch.tensor(rewards, dtype=torch.float64, device="cpu")).tolist())
    return [r if r.score.value is None else replace(r, advantage=next(values)) for r in group]


def split_updates(
    groups: Sequence[Sequence[Rollout]], updates: int, version: int
) -> list[list[Example]]:
    """Equal runs of whole groups, in the order in which their prompts were drawn."""
    size = len(groups) // updates
    return [
        [
            Example(
                r.prompt.token_ids,
                r.response_ids,
                r.response_mask,
                r.logprobs,
                r.advantage,
                is_stale=min(r.policy_versions) < version,
            )
            for group in groups[start : start + size]
            for r in group
            if r.advantage is not None
        ]
        for start in range(0, len(groups), size)
    ]
