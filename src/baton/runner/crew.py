"""A run's workers: start them, load them, and join them by weight sync."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

from baton.controller import WorkerGroup
from baton.controller.runtime import Pool, Runtime, open_runtime
from baton.device.compiler import close_torch_cache
from baton.errors import BatonError, ClusterError
from baton.records import Request
from baton.rewards.scorer import Scorer
from baton.runner.placement import place
from baton.runner.plan import Plan
from baton.runner.reward_group import RewardGroup
from baton.runner.reward_worker import PolicyRewardWorker, RewardJob, RewardWorker
from baton.runner.sampling import SamplerWorker, SamplingJob
from baton.runner.worker import PolicyWorker
from baton.sampler.interface import EngineSettings
from baton.sync import CheckpointEngineManager
from baton.workers.fleet import Fleet, Spares

_PROBE_TOKENS = 16
# Methods do not run on an actor's main thread, and other threads' arenas give memory back.
_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1"}


@contextmanager
def start_crew(plan: Plan) -> Iterator["Crew"]:
    cluster = plan.config.cluster
    close_torch_cache()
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
        classes, pools = zip(*self._reserve(), strict=True)
        if len(pools) == 1:
            groups = [self._start(pools[0], classes[0])]
        else:
            with ThreadPoolExecutor(len(pools)) as threads:
                groups = list(threads.map(self._start, pools, classes))
        self.trainers = groups[0]
        started = list(zip(classes, groups, pools, strict=True))
        self._samplers = {group: pool for cls, group, pool in started if cls is SamplerWorker}
        self._rewarder = next(((g, pool) for cls, g, pool in started if cls is RewardWorker), None)
        self._processes = Counter(node for group in groups for node in group.nodes)
        if config.cluster.runtime != "local":
            for group in groups:
                self._share_hosts(group)
        hardware = self.trainers.hardware(config.model.dtype)
        self.placement = place(plan, hardware, self.trainers.nodes)
        if self.trainers.world_size > 1:
            self.trainers.init_process_group()

    async def start_reward_model(self, scorer: Scorer) -> None:
        """Call it before the trainers load, as they size their batches by the memory left."""
        if (model := scorer.model) is None:
            return
        config = self._plan.config
        job = RewardJob(model.source, config.model.dtype, model.probe)
        if self._rewarder:
            group, pool = self._rewarder
            restart = partial(self._restart, pool, RewardWorker)
            workers = RewardGroup(group, job, restart, config.cluster.max_restarts)
        else:
            workers = RewardGroup(self.trainers, job, None, 0)
        await workers.load()
        is_raw = config.data.raw_text or not self._plan.source.tokenizer.chat_template
        model.connect(workers.classify, is_raw=is_raw)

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

    def _reserve(self) -> list[tuple[type, Pool]]:
        """Each group's class and pool. The trainers come first."""
        config = self._plan.config
        size, model = config.rollout.tensor_parallel, config.reward_model
        wanted = self._plan.devices
        trainers, rewarders = wanted.pop("cluster.trainers"), wanted["reward_model.workers"]
        trainer = PolicyRewardWorker if model.path and not rewarders else PolicyWorker
        pools: list[tuple[type, Pool]] = [(trainer, self._runtime.pool(trainers))]
        try:
            for _ in range(wanted["cluster.samplers"] // size):
                pools.append((SamplerWorker, self._runtime.pool(size)))
            if rewarders:
                pools.append((RewardWorker, self._runtime.pool(rewarders)))
        except ClusterError as error:
            more = " and ".join(f"{n} more for {key}" for key, n in wanted.items() if n)
            raise ClusterError(
                f"The run wants {trainers} devices for cluster.trainers and {more}. {error}"
            ) from None
        return pools

    def _start(self, pool: Pool, cls: type) -> WorkerGroup:
        group = self._runtime.group(pool, cls, env=_ENVIRONMENT)
        size = self._plan.config.rollout.tensor_parallel
        samples = cls is SamplerWorker or (
            cls is not RewardWorker and self._plan.config.cluster.colocate
        )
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
            max_tokens=plan.prompt_room + plan.max_response_tokens,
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

    async def _restart(self, pool: Pool, cls: type, lost: WorkerGroup) -> WorkerGroup:
        def start() -> WorkerGroup:
            lost.close()
            group = self._start(pool, cls)
            self._share_hosts(group)
            return group

        try:
            return await asyncio.to_thread(start)
        except asyncio.CancelledError:  # the run is ending, and will wait for that thread
            self._runtime.stop_waiting()
            raise

    async def _replace(self, lost: WorkerGroup) -> WorkerGroup:
        group = await self._restart(self._samplers[lost], SamplerWorker, lost)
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
