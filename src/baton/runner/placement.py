"""The sizes that depend on the workers' devices."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from baton.device.hardware import Hardware
from baton.device.sizes import tuning
from baton.errors import ClusterError, ConfigError
from baton.learner.optimizer import state_bytes
from baton.model.architectures import why_not_fast
from baton.model.memory import TokenCost
from baton.runner.plan import Plan


@dataclass(frozen=True, slots=True)
class Placement:
    hardware: Hardware  # of the rank with the least memory
    nodes: int
    shard_size: int
    cost: TokenCost
    cache_bytes: int


def place(plan: Plan, ranks: Sequence[Hardware], nodes: Sequence[object]) -> Placement:
    """`ranks` and `nodes` give each trainer's device and node."""
    hardware = min(ranks, key=lambda rank: rank.free)
    for rank, other in enumerate(ranks):
        if (other.device.type, other.dtype) != (ranks[0].device.type, ranks[0].dtype):
            raise ClusterError(
                f"Rank 0 would train in {ranks[0]}, but rank {rank} in {other}. Give all nodes the "
                "same kind of device and build of torch, or set model.dtype. `baton doctor` "
                "compares them."
            )
    config = plan.source.config
    cost = TokenCost.of(config, hardware.dtype, fast=why_not_fast(config) is None)
    cache = _cache_bytes(plan, cost, tuning(hardware.device).decode_rows)
    needed = (plan.longest_prompt + plan.max_response_tokens) * cost.cache
    if cache < needed:
        raise ConfigError(
            f"rollout.cache_mb is {plan.config.rollout.cache_mb:g}, too little for the longest "
            f"prompt with its response. Set it to {math.ceil(needed / 2**20)} or more, or remove "
            "it."
        )
    shard_size = plan.config.cluster.shard_size or _shard_size(plan, hardware, nodes)
    return Placement(hardware, len(set(nodes)), shard_size, cost, cache)


def _shard_size(plan: Plan, hardware: Hardware, nodes: Sequence[object]) -> int:
    """One node's ranks where that leaves room, so that only gradient sums cross the network."""
    size, *others = set(Counter(nodes).values())
    state = state_bytes(plan.config.optim, plan.parameters, hardware.dtype, size)
    return len(nodes) if others or size == 1 or state > hardware.free / 2 else size


def _cache_bytes(plan: Plan, cost: TokenCost, most_rows: int) -> int:
    """The user's budget, or else what a sampler's share of the steps under way needs."""
    rollout, ranks = plan.config.rollout, plan.samplers
    if rollout.cache_mb is not None:
        return int(rollout.cache_mb * 2**20)
    prompt, response = plan.longest_prompt, plan.max_response_tokens
    # Shares are even in cost, so one with short prompts has more rows.
    share = 1 if ranks == 1 else 1.5 / ranks
    responses = plan.prompts_per_step * rollout.group_size * (rollout.max_lag + 1)
    rows = min(math.ceil(responses * share), most_rows)
    training = (math.ceil(rows / rollout.group_size) + 1) * prompt + rows * response
    validation = min(math.ceil(len(plan.val) * share), most_rows) * (prompt + response)
    # Validation shares no prompts. It may use the room that the gradients have left.
    gradients = 4 * plan.parameters // ranks
    return max(training * cost.cache, min(validation * cost.cache, gradients))
