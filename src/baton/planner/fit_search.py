"""Find the fewest trainers, and for them the simplest settings, with which a run would fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from baton.parallel.mesh import DP_ONLY, ParallelSizes
from baton.plan import Plan
from baton.plan.models import layouts, parallel_of
from baton.planner.estimate import MemoryEstimate, MemoryEstimator, text_setting
from baton.planner.placement import Placement, nodes_of, shard_size_of

Changes = dict[str, Any]  # by dotted key

MOST_TRAINERS = 1024
_FILLED = 0.9  # the rest is for libraries, the collectives' buffers and gaps between tensors
_OWN_SIZES = ("train.micro_batch_tokens", "train.recompute", "rollout.cache_mb")


def find_fit(plan: Plan, placement: Placement) -> Changes | None:
    """The keys to change so that the plan fits, or None if no change would do."""
    search = _Search(plan, placement)
    found = next(filter(None, map(search.among, search.counts)), None)
    return found and {key: value for key, value in found.items() if value != plan.config.get(key)}


class _Search:
    """Tries the layouts of one number of trainers at a time."""

    def __init__(self, plan: Plan, placement: Placement) -> None:
        hardware, trainers = placement.hardware, plan.config.cluster.trainers
        self._plan, self._config, self._node_size = plan, plan.config, placement.node_size
        self._free = int(hardware.free * _FILLED)
        self._estimator = MemoryEstimator.of(plan, replace(hardware, free=self._free))
        self._may_grow = hardware.device.type != "cpu"  # more processes only divide a host's memory
        more = [2**n for n in range(MOST_TRAINERS.bit_length()) if 2**n > trainers]
        self.counts = [trainers, *(more if self._may_grow else ())]

    def among(self, trainers: int) -> Changes | None:
        if self._estimator.resting(self._config.changed(_keys(DP_ONLY)), trainers) > self._free:
            return None
        fitting = [
            training
            for training in self._trainings(trainers)
            if self._estimate(training).update.total <= self._free
        ]
        every = (b | a for a, b in product(self._samplings(trainers), fitting))
        return next(filter(self._fits, every), None)

    def _trainings(self, trainers: int) -> Iterator[Changes]:
        """The present ones first, and then those that exchange the least."""
        config, cluster = self._config, self._config.cluster
        start: Changes = {"cluster.trainers": trainers}
        start |= {"cluster.runtime": "ray"} if trainers > 1 else {}
        freed = {key: None for key in _OWN_SIZES if config.get(key) is not True}
        for parallel, sizes, shard_size in product(
            self._layouts, ({}, freed), dict.fromkeys([cluster.shard_size, None, trainers])
        ):
            ranks = shard_size or trainers
            is_new = not sizes or any(config.get(key) is not None for key in sizes)
            if is_new and trainers % ranks == ranks % parallel.size == 0:
                yield start | _keys(parallel) | {"cluster.shard_size": shard_size} | sizes

    @cached_property
    def _layouts(self) -> list[ParallelSizes]:
        if not self._plan.algorithm:
            return [DP_ONLY]
        working = layouts(self._plan.aux.skeletons, math.lcm(*self.counts))
        # Tensor ranks exchange activations in every layer, which only a node's own links can bear.
        near = [each for each in working if self._node_size % each.tensor == 0]
        near.sort(key=lambda each: (each.size, each.tensor, each.sequence))
        return list(dict.fromkeys([parallel_of(self._config), *near]))

    def _samplings(self, trainers: int) -> Iterator[Changes]:
        config, rollout = self._config, self._config.rollout
        if not self._plan.generation:
            yield {}
            return
        heads = text_setting(self._plan.aux.footprints["policy"], "num_attention_heads")
        name = "vllm" if rollout.engine == "native" else rollout.engine
        engines = {rollout.tensor_parallel: rollout.engine} | {
            size: name
            for size in range(rollout.tensor_parallel + 1, self._node_size + 1)
            if heads % size == self._node_size % size == 0 and not config.train.replay_routing
        }
        places: list[Changes] = [{}]
        if config.cluster.colocate:  # any other number of samplers would have to follow the rest
            places = [{"cluster.samplers": 1}]
            if self._may_grow and config.sync.backend != "naive":
                apart = {"cluster.runtime": "ray", "cluster.colocate": False}
                places.append(apart | {"train.offload": False})
        for place, (size, engine) in product(places, engines.items()):
            keys = place | {"rollout.engine": engine, "rollout.tensor_parallel": size}
            if not place.get("cluster.colocate", config.cluster.colocate):
                yield keys
            elif trainers % size == 0:
                yield from (keys, keys | {"train.offload": True})

    def _fits(self, changes: Changes) -> bool:
        """A cache that holds less than a group would fit, but sample very slowly."""
        estimate, config = self._estimate(changes), self._config.changed(changes)
        is_chosen = self._plan.generation and config.rollout.cache_mb is None
        is_cramped = is_chosen and estimate.sampling.sequences < config.rollout.group_size
        return estimate.peak <= self._free and not is_cramped

    def _estimate(self, changes: Changes) -> MemoryEstimate:
        config, estimator = self._config.changed(changes), self._estimator
        nodes = nodes_of(config.cluster.trainers, self._node_size)
        cache = int((config.rollout.cache_mb or 0) * 2**20) or self._free * self._node_size
        return estimator.estimate(config, shard_size_of(estimator, config, nodes), cache)


def _keys(parallel: ParallelSizes) -> Changes:
    return {f"cluster.{axis}_parallel": size for axis, size in parallel._asdict().items()}
