"""The sizes that depend on the workers' devices: shards, the KV cache, and overlap."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.algorithms.advantages import ADVANTAGES
from baton.algorithms.losses import LOSSES
from baton.config import Config
from baton.device.hardware import Hardware, tuning
from baton.errors import ClusterError, ConfigError
from baton.plan import Plan
from baton.plan.models import parallel_of
from baton.planner.estimate import MemoryEstimate, MemoryEstimator

_USUAL_DEVICES_PER_NODE = 8
_MOST_OF_FREE = 0.85  # the estimate counts tensors alone


@dataclass(frozen=True, slots=True)
class ChunkSize:
    """The least of a step that is worth a pass of its own, while the rest is still sampled."""

    groups: int  # one for each model-parallel group of ranks
    tokens: int  # for each of those


@dataclass(frozen=True, slots=True)
class Placement:
    """How a plan lies on the devices that it has got."""

    hardware: Hardware  # of the rank with the least memory
    nodes: int
    node_size: int  # the most trainers that one node could have, as far as is known
    shard_size: int
    cache_bytes: int
    estimate: MemoryEstimate
    no_overlap: str | None  # why not
    least_chunk: ChunkSize | None  # with overlap
    rollout_nodes: Sequence[str] | None = None  # each rollout worker's, once a cluster is asked


def preview(plan: Plan) -> Placement:
    """A dry run's placement: on the devices that the config gives, or on ones like this."""
    config, trainers = plan.config, plan.config.cluster.trainers
    gib, size = config.cluster.device_gb, config.cluster.devices_per_node
    size = size or (_USUAL_DEVICES_PER_NODE if gib else trainers)
    dtype, ranks = config.model.dtype, config.rollout.tensor_parallel
    hardware = Hardware.given(dtype, gib) if gib else Hardware.here(dtype)
    if hardware.device.type == "cpu":  # a node's workers share its memory
        workers = sum(plan.devices.values())
        sharing = min(config.cluster.devices_per_node or workers, workers)
        hardware = replace(hardware, free=hardware.free // sharing)
    is_known = gib or config.cluster.devices_per_node
    if is_known and (
        ranks > size or (config.cluster.colocate and trainers > size and size % ranks)
    ):
        raise ConfigError(
            f"rollout.tensor_parallel is {ranks}, but a sampler's devices lie on one node, which "
            f"has {size}. Lower it to a divisor of {size}, or set cluster.devices_per_node."
        )
    placement = place(plan, [hardware] * trainers, nodes_of(trainers, size))
    return replace(placement, node_size=size) if is_known else placement


def nodes_of(trainers: int, node_size: int) -> list[int]:
    return [rank // node_size for rank in range(trainers)]


def place(plan: Plan, ranks: Sequence[Hardware], nodes: Sequence[object]) -> Placement:
    """Fit a plan to its devices. `ranks` and `nodes` give each trainer's device and node."""
    hardware = min(ranks, key=lambda rank: rank.free)
    for rank, other in enumerate(ranks):
        if (other.device.type, other.dtype) != (ranks[0].device.type, ranks[0].dtype):
            raise ClusterError(
                f"Rank 0 would train in {ranks[0]}, but rank {rank} in {other}. Give all nodes the "
                "same kind of device and build of torch, or set model.dtype. `baton doctor` "
                "compares them."
            )
    config, estimator = plan.config, MemoryEstimator.of(plan, hardware)
    cache = _cache_bytes(estimator) if plan.generation else 0
    shard_size, counts = shard_size_of(estimator, config, nodes), Counter(nodes)
    estimate = estimator.estimate(config, shard_size, cache)
    if plan.generation and config.rollout.engine != "native":
        # An engine takes all that it is given, where the native sampler looks at what is free.
        cache = min(cache, estimate.sampling.cache * config.rollout.tensor_parallel)
    why, least = why_no_overlap(plan, estimate, shard_size, hardware.free), None
    if not why:
        tokens = tuning(hardware.device).chunk_tokens
        tokens = min(tokens, config.train.micro_batch_tokens or tokens)
        least = ChunkSize(len(ranks) // parallel_of(config).model_parallel, tokens)
        state = estimate.update.state + sum_bytes(plan, shard_size)
        estimate = estimate._replace(update=estimate.update._replace(state=state))
    node_size = max(counts.values())
    if len(counts) == 1 and hardware.device.type != "cpu":  # they may be a few of its devices
        node_size = max(node_size, _USUAL_DEVICES_PER_NODE)
    return Placement(hardware, len(counts), node_size, shard_size, cache, estimate, why, least)


def shard_size_of(estimator: MemoryEstimator, config: Config, nodes: Sequence[object]) -> int:
    """One node's ranks where that leaves room, so that only gradient sums cross the network."""
    if config.cluster.shard_size:
        return config.cluster.shard_size
    size, *others = set(Counter(nodes).values())
    if others or size in (1, len(nodes)) or size % parallel_of(config).size:
        return len(nodes)
    within, free = estimator.estimate(config, size, 0), estimator.hardware.free
    return len(nodes) if within.update.state > free / 2 or within.peak > free else size


def _cache_bytes(estimator: MemoryEstimator) -> int:
    """The user's budget, or else what a sampler's share of the steps under way needs."""
    plan, most_rows = estimator.plan, tuning(estimator.hardware.device).decode_rows
    rollout, ranks = plan.config.rollout, plan.samplers
    cost, is_paged = estimator.sampling_cost(plan.config), estimator.is_paged(plan.config)
    if rollout.cache_mb is not None:
        tokens = estimator.sequence
        needed = cost.least_cache(tokens - 1) if is_paged else tokens * cost.cache + cost.state
        if rollout.cache_mb * 2**20 < needed:
            raise ConfigError(
                f"rollout.cache_mb is {rollout.cache_mb:g}, too little for the longest prompt with "
                f"its response. Set it to {math.ceil(needed / 2**20)} or more, or remove it."
            )
        return int(rollout.cache_mb * 2**20)
    prompt, response = plan.workload.prompt_room, plan.max_response_tokens

    def room(rows: int, prompts: int) -> int:
        if is_paged:
            return cost.full_cache(prompts * prompt + rows * response, rows)
        return rows * ((prompt + response) * cost.cache + cost.state)

    # Shares are even in cost, so one with short prompts has more rows.
    share = 1 if ranks == 1 else 1.5 / ranks
    responses = plan.prompts_per_step * rollout.group_size * (rollout.max_lag + 1)
    if plan.workload.has_turns and is_paged:  # an episode stays cached while it waits
        most_rows = responses
    rows = min(math.ceil(responses * share), most_rows)
    training = room(rows, math.ceil(rows / rollout.group_size) + 1)
    samples = plan.config.eval.samples
    rows = min(math.ceil(plan.workload.val_prompts * samples * share), most_rows)
    validation = room(rows, math.ceil(rows / samples))
    # Validation shares few prompts. It may use the room that the gradients have left.
    gradients = 4 * plan.parameters // ranks
    return max(training, min(validation, gradients))


def could_overlap(plan: Plan) -> bool:
    """Whether the trainers would otherwise wait for samplers that are not themselves."""
    config = plan.config
    is_rl = plan.algorithm and plan.algorithm.advantage
    return bool(is_rl) and not (config.cluster.colocate or config.rollout.max_lag)


def why_no_overlap(plan: Plan, estimate: MemoryEstimate, shard_size: int, free: int) -> str | None:
    if not (plan.algorithm and could_overlap(plan)):
        return "the trainers do not wait for samplers"
    config, algorithm = plan.config, plan.algorithm
    updates = config.train.updates_per_step * config.train.epochs_per_step
    is_known = (  # a user's function may keep state from call to call
        getattr(algorithm.advantage, "func", None) in ADVANTAGES.values()
        and getattr(algorithm.objective.loss, "func", None) in LOSSES.values()
    )
    peak = max(estimate.update.total, estimate.hand_over) + sum_bytes(plan, shard_size)
    reasons = {
        "train.overlap is false": not config.train.overlap,
        "a step has several updates": updates > 1,
        "the advantage or the loss is your own, or for groups of one": not is_known,
        "the advantage looks at the whole step": algorithm.sees_whole_step,
        "the loss picks among the whole step's tokens": algorithm.objective.pick,
        "importance weights are normalized over the step": config.algorithm.importance_normalize,
        "the loss has two aggregations": algorithm.objective.term_weights,
        "the reward model scores a whole step at once": config.reward_model.path,
        "its gradient sum does not fit": peak > _MOST_OF_FREE * free,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def sum_bytes(plan: Plan, shard_size: int) -> int:
    """The size of a rank's float64 sum of the chunks' gradients."""
    policy = plan.aux.footprints["policy"]
    return 8 * policy.kept(parallel_of(plan.config), shard_size)["trained"]
