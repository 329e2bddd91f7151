"""Find the fewest trainers, and for them the simplest settings, with which a run would fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from baton.config import Config
from baton.parallel.mesh import DP_ONLY, ParallelSizes
from baton.runner.estimate import Estimate, Estimator, text_setting
from baton.runner.layouts import layouts, parallel_of
from baton.runner.placement import Placement, nodes_of, shard_size_of
from baton.runner.plan import Plan

Changes = dict[str, Any]  # by dotted key

MOST_TRAINERS = 1024
_FILLED = 0.9  # the rest is for libraries, the collectives' buffers and gaps between tensors
_OWN_SIZES = ("train.micro_batch_tokens", "train.recompute", "rollout.cache_mb")


def advise(plan: Plan, placement: Placement) -> Changes | None:
    """The keys to change, or None if none would do."""
    search = _Search(plan, placement)
    found = next(filter(None, map(search.among, search.counts)), None)
    return found and {key: value for key, value in found.items() if value != _get(plan.config, key)}


class _Search:
    def __init__(self, plan: Plan, placement: Placement) -> None:
        hardware, trainers = placement.hardware, plan.config.cluster.trainers
        self._plan, self._config, self._node_size = plan, plan.config, placement.node_size
        self._free = int(hardware.free * _FILLED)
        self._estimator = Estimator.of(plan, replace(hardware, free=self._free))
        self._may_grow = hardware.device.type != "cpu"  # more processes only divide a host's memory
        more = [2**n for n in range(MOST_TRAINERS.bit_length()) if 2**n > trainers]
        self.counts = [trainers, *(more if self._may_grow else ())]

    def among(self, trainers: int) -> Changes | None:
        if self._estimator.resting(_changed(self._config, _keys(DP_ONLY)), trainers) > self._free:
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
        freed = {key: None for key in _OWN_SIZES if _get(config, key) is not True}
        for parallel, sizes, shard_size in product(
            self._layouts, ({}, freed), dict.fromkeys([cluster.shard_size, None, trainers])
        ):
            ranks = shard_size or trainers
            is_new = not sizes or any(_get(config, key) is not None for key in sizes)
            if is_new and trainers % ranks == ranks % parallel.size == 0:
                yield start | _keys(parallel) | {"cluster.shard_size": shard_size} | sizes

    @cached_property
    def _layouts(self) -> list[ParallelSizes]:
        if self._config.command == "eval":
            return [DP_ONLY]
        working = layouts(self._plan.companions.skeletons, math.lcm(*self.counts))
        # Tensor ranks exchange activations in every layer, which only a node's own links can bear.
        near = [each for each in working if self._node_size % each.tensor == 0]
        near.sort(key=lambda each: (each.size, each.tensor, each.sequence))
        return list(dict.fromkeys([parallel_of(self._config), *near]))

    def _samplings(self, trainers: int) -> Iterator[Changes]:
        config, rollout = self._config, self._config.rollout
        if config.command == "sft":
            yield {}
            return
        heads = text_setting(self._plan.companions.footprints["policy"], "num_attention_heads")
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
        estimate, config = self._estimate(changes), _changed(self._config, changes)
        is_chosen = config.command != "sft" and config.rollout.cache_mb is None
        is_cramped = is_chosen and estimate.sampling.sequences < config.rollout.group_size
        return estimate.peak <= self._free and not is_cramped

    def _estimate(self, changes: Changes) -> Estimate:
        config, estimator = _changed(self._config, changes), self._estimator
        nodes = nodes_of(config.cluster.trainers, self._node_size)
        cache = int((config.rollout.cache_mb or 0) * 2**20) or self._free * self._node_size
        return estimator.estimate(config, shard_size_of(estimator, config, nodes), cache)


def _keys(parallel: ParallelSizes) -> Changes:
    return {f"cluster.{axis}_parallel": size for axis, size in parallel._asdict().items()}


def _changed(config: Config, changes: Changes) -> Config:
    for key, value in changes.items():
        name, _, field = key.partition(".")
        if value != _get(config, key):
            section = getattr(config, name).model_copy(update={field: value})
            config = config.model_copy(update={name: section})
    return config


def _get(config: Config, key: str) -> Any:
    name, _, field = key.partition(".")
    return getattr(getattr(config, name), field)
