"""A run's workers: start them, load them, and join them by weight sync."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from baton.controller import WorkerGroup
from baton.controller.runtime import Pool, Runtime, open_runtime
from baton.errors import BatonError, ClusterError
from baton.records import Request
from baton.runner.placement import place
from baton.runner.plan import Plan
from baton.runner.sampling import SamplerWorker, SamplingJob
from baton.runner.worker import PolicyWorker
from baton.sampler.fleet import Fleet
from baton.sampler.interface import EngineSettings
from baton.sampler.spares import Spares
from baton.sync import CheckpointEngineManager

_PROBE_TOKENS = 16
# Methods do not run on an actor's main thread, and other threads' arenas give memory back.
_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1"}


@contextmanager
def start_crew(plan: Plan) -> Iterator["Crew"]:
    cluster = plan.config.cluster
    with open_runtime(cluster.runtime, timeout_s=cluster.timeout_s) as runtime:
        crew = Crew(plan, runtime)
        try:
            yield crew
        finally:
            crew.finish()


class Crew:
    """Its workers have no weights yet. `placement` has the sizes that their devices allow."""

    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        self._plan, self._runtime, config = plan, runtime, plan.config
        pools = self._reserve()
        classes = [PolicyWorker, *[SamplerWorker] * (len(pools) - 1)]
        if len(pools) == 1:
            groups = [self._start(pools[0], PolicyWorker)]
        else:
            with ThreadPoolExecutor(len(pools)) as threads:
                groups = list(threads.map(self._start, pools, classes))
        self.trainers = groups[0]
        self._samplers = dict(zip(groups[1:], pools[1:], strict=True))
        self._processes = Counter(node for group in groups for node in group.nodes)
        if config.cluster.runtime != "local":
            for group in groups:
                self._share_hosts(group)
        hardware = self.trainers.hardware(config.model.dtype)
        self.placement = place(plan, hardware, self.trainers.nodes)
        if self.trainers.world_size > 1:
            self.trainers.init_process_group()

    async def start_samplers(self) -> Fleet:
        """The trainers must be loaded. The fleet is asleep."""
        config, replicas = self._plan.config, list(self._samplers) or [self.trainers]
        await asyncio.gather(*map(self._load, replicas))
        manager = CheckpointEngineManager(self._plan.sync, self.trainers, replicas)
        limit = config.cluster.max_restarts * len(replicas)
        spares = Spares(self._replace, limit) if self._samplers else None
        return Fleet(manager, config.rollout.tensor_parallel, spares, self._probe())

    def finish(self) -> None:
        for group in (self.trainers, *self._samplers):
            with suppress(BatonError):  # the group may have ended
                group.execute_all_async("finish")

    def _reserve(self) -> list[Pool]:
        cluster, size = self._plan.config.cluster, self._plan.config.rollout.tensor_parallel
        pools = [self._runtime.pool(cluster.trainers)]
        try:
            for _ in range(0 if cluster.colocate else cluster.samplers):
                pools.append(self._runtime.pool(size))
        except ClusterError as error:
            raise ClusterError(
                f"The run wants {cluster.trainers} devices for cluster.trainers and "
                f"{cluster.samplers * size} more for cluster.samplers. {error}"
            ) from None
        return pools

    def _start(self, pool: Pool, cls: type) -> WorkerGroup:
        group = self._runtime.group(pool, cls, env=_ENVIRONMENT)
        size = self._plan.config.rollout.tensor_parallel
        samples = cls is SamplerWorker or self._plan.config.cluster.colocate
        if samples and any(count % size for count in Counter(group.nodes).values()):
            raise ClusterError(
                f"rollout.tensor_parallel is {size}, but a sampler's devices would lie on several "
                "nodes. Lower it to a number that divides each node's free devices."
            )
        return group

    def _share_hosts(self, group: WorkerGroup) -> None:
        threads = os.environ.get("OMP_NUM_THREADS", "")
        group.own_process(
            [max(self._processes[node], group.nodes.count(node)) for node in group.nodes],
            [int(threads) if threads.isdigit() else None] * group.world_size,
        )

    async def _load(self, group: WorkerGroup) -> None:
        plan, rollout = self._plan, self._plan.config.rollout
        settings = EngineSettings(
            model=plan.config.model,
            dtype=self.placement.hardware.dtype,
            max_tokens=plan.longest_prompt + plan.max_response_tokens,
            cache_bytes=self.placement.cache_bytes,
            colocated=group is self.trainers,
            devices=await group.call("visible_device"),
            kwargs=rollout.engine_kwargs,
        )
        await group.call(
            "start_sampler",
            SamplingJob(
                rollout.engine, settings, rollout.tensor_parallel, plan.config.cluster.timeout_s
            ),
        )

    async def _replace(self, lost: WorkerGroup) -> WorkerGroup:
        def start() -> WorkerGroup:
            lost.close()
            group = self._start(self._samplers[lost], SamplerWorker)
            self._share_hosts(group)
            return group

        try:
            group = await asyncio.to_thread(start)
        except asyncio.CancelledError:  # the run is ending, and will wait for that thread
            self._runtime.stop_waiting()
            raise
        try:
            await self._load(group)
        except BatonError:
            await asyncio.to_thread(group.close)
            raise
        self._samplers[group] = self._samplers.pop(lost)
        return group

    def _probe(self) -> Request | None:
        """Where a step may have no token of the present weights, these are checked instead."""
        plan, rollout = self._plan, self._plan.config.rollout
        if not rollout.max_lag:
            return None
        return Request(
            prompt_ids=min((prompt.token_ids for prompt in plan.train), key=len),
            max_tokens=min(_PROBE_TOKENS, plan.max_response_tokens),
            temperature=rollout.temperature,
            top_p=rollout.top_p,
            top_k=rollout.top_k,
            stop_ids=frozenset(),
            seed=0,
        )
