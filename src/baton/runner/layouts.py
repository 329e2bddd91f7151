"""Check a run's tensor, sequence and expert sizes against its models, before any is loaded."""

from collections.abc import Iterator, Mapping
from itertools import product

from transformers import PreTrainedModel

from baton.config import Config
from baton.errors import ConfigError
from baton.model.architectures import why_not_fast
from baton.parallel.mesh import DP_ONLY, ParallelSizes
from baton.parallel.plan import ShardingPlan, expert_count

Skeletons = Mapping[str, PreTrainedModel]  # by the key that names each; the policy's comes first

_MOST_LISTED = 12


def parallel_of(config: Config) -> ParallelSizes:
    cluster = config.cluster
    return ParallelSizes(
        cluster.tensor_parallel, cluster.sequence_parallel, cluster.expert_parallel
    )


def layouts(skeletons: Skeletons, ranks: int) -> Iterator[ParallelSizes]:
    """Those that work on so many ranks, the smallest first."""
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    possible = [
        [n for n in sizes if not _why_not(skeletons, DP_ONLY._replace(**{axis: n}))]
        for axis in ParallelSizes._fields
    ]
    for parallel in sorted(
        map(ParallelSizes._make, product(*possible)), key=lambda each: each.size
    ):
        if ranks % parallel.size == 0 and not _why_not(skeletons, parallel):
            yield parallel


def spelt(parallel: ParallelSizes) -> str:
    """As a user would type it."""
    keys = [f"cluster.{axis}_parallel={n}" for axis, n in parallel._asdict().items() if n > 1]
    return " ".join(keys) or "none of the three"


def check_layout(config: Config, skeletons: Skeletons) -> None:
    policy, cluster, parallel = next(iter(skeletons.values())), config.cluster, parallel_of(config)
    if config.train.replay_routing:
        if not expert_count(policy) or why_not_fast(policy.config):
            raise ConfigError(
                "train.replay_routing is true, but the model is not a mixture of experts that "
                "takes the fast path. Remove it."
            )
        if config.rollout.engine != "native":
            raise ConfigError(
                "train.replay_routing is true, but only the native sampler tells its routing. "
                "Remove it, or rollout.engine."
            )
    key = "cluster.shard_size" if cluster.shard_size else "cluster.trainers"
    ranks = cluster.shard_size or cluster.trainers
    reason = _why_not(skeletons, parallel)
    if ranks % parallel.size:
        reason = f"their product, {parallel.size}, does not divide {key} ({ranks})"
    if reason:
        working = [f"\n  {spelt(each)}" for each in layouts(skeletons, ranks)]
        more = f"\n  and {len(working) - _MOST_LISTED} larger ones" * (len(working) > _MOST_LISTED)
        raise ConfigError(
            f"{spelt(parallel)} cannot work: {reason}. With {key}={ranks}, these would:"
            f"{''.join(working[:_MOST_LISTED])}{more}"
        )


def _why_not(skeletons: Skeletons, parallel: ParallelSizes) -> str | None:
    if parallel == DP_ONLY:
        return None
    if parallel.expert > 1 and not any(map(expert_count, skeletons.values())):
        return "the model is no mixture of experts"
    for key, skeleton in skeletons.items():
        if reason := ShardingPlan(skeleton, parallel).why_not():
            return f"for the model at {key}, {reason}"
    return None
