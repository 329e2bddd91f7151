"""A session's groups of workers: reserve and start them, load them, and replace lost ones."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from baton.controller import WorkerGroup
from baton.controller.resources import ResourcePool
from baton.controller.runtime import Runtime, open_runtime
from baton.device.hardware import end_idle_threads
from baton.device.kernels import close_torch_cache
from baton.errors import BatonError, ClusterError
from baton.plan import Plan
from baton.planner.placement import place
from baton.records import Request
from baton.sampler.interface import EngineSettings
from baton.support.aio import gather
from baton.support.progress import phase, tasks_done
from baton.sync import CheckpointEngineManager
from baton.workers.learner import LearnerClient, LearnerSpec, LearnerWorker
from baton.workers.restarter import Restarter
from baton.workers.reward import RewardClient, RewardSpec, RewardWorker
from baton.workers.rollout import RolloutWorker
from baton.workers.rollout_pool import RolloutPool
from baton.workers.rollout_set import RolloutSet
from baton.workers.router import Router
from baton.workers.sampler import SamplerSpec, SamplerWorker, start_engines
from baton.workers.sampler_pool import SamplerPool

_PROBE_TOKENS = 16
# Methods do not run on an actor's main thread, and other threads' arenas give memory back.
_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1"}


@contextmanager
def start_workers(plan: Plan) -> Iterator["WorkerSet"]:
    """On leaving, every process that they are is gone."""
    cluster = plan.config.cluster
    close_torch_cache()
    with open_runtime(
        cluster.runtime, address=cluster.address, timeout_s=cluster.timeout_s
    ) as runtime:
        workers = WorkerSet(plan, runtime)
        try:
            yield workers
        finally:
            workers.finish()


class WorkerSet:
    """The trainers, samplers, reward and rollout workers of a plan. They start without weights."""

    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        self.plan, self._runtime, config = plan, runtime, plan.config
        self._players = RolloutSet(plan, runtime, self._restart)
        classes, pools = zip(*self._reserve(), strict=True)
        groups = list(map(self._checked, runtime.groups(pools, classes, _ENVIRONMENT), classes))
        self.trainers = groups[0]
        started = list(zip(classes, groups, pools, strict=True))
        self._samplers = {group: pool for cls, group, pool in started if cls is SamplerWorker}
        self._rewarder = next(((g, pool) for cls, g, pool in started if cls is RewardWorker), None)
        self._players.attach([group for cls, group, _ in started if cls is RolloutWorker])
        groups = [group for cls, group, _ in started if cls is not RolloutWorker]  # with a model
        self._processes = Counter(node for group in groups for node in group.nodes)
        if config.cluster.runtime != "local":
            self._share_hosts(*groups)
        hardware = self.trainers.hardware(config.model.dtype)
        placement = place(plan, hardware, self.trainers.nodes)
        self.placement = replace(placement, rollout_nodes=tuple(self._players.nodes))
        end_idle_threads()  # of the planner or the user's program, beside a local worker's
        if self.trainers.world_size > 1:
            self.trainers.init_process_group()
        self.learner = LearnerClient(self.trainers, plan)

    @property
    def shares_devices(self) -> bool:
        """Whether the trainers and the samplers must take turns."""
        return self.plan.config.cluster.colocate

    async def load(self, commits: dict[str, str] | None = None) -> None:
        players = self._players.load(commits or self.plan.aux.commits)
        await gather([self._load_models(commits), players])

    async def _load_models(self, commits: dict[str, str] | None) -> None:
        """The reward model and then the trainers, which size their batches by what is left."""
        config, generation = self.plan.config, self.plan.generation
        if generation and (model := generation.scorer.model):
            spec = RewardSpec(model.source, config.model.dtype, model.probe)
            if self._rewarder:
                group, pool = self._rewarder
                restart = partial(self._restart, pool, RewardWorker)
                client = RewardClient(group, spec, restart, config.cluster.max_restarts)
            else:
                client = RewardClient(self.trainers, spec, None, 0)
            with phase("Loading the reward model"):
                await client.load()
            is_raw = config.data.raw_text or not self.plan.source.tokenizer.chat_template
            model.connect(client.classify, is_raw=is_raw)
        with phase("Loading the trainers' weights"):
            await self.learner.load(LearnerSpec.of(self.plan, self.placement.shard_size, commits))

    async def start_samplers(self) -> SamplerPool:
        """The trainers must be loaded. The pool is asleep."""
        config, replicas = self.plan.config, list(self._samplers) or [self.trainers]
        assert self.plan.generation
        starts = [asyncio.create_task(self._start_engines(group)) for group in replicas]
        with phase("Starting the samplers", partial(tasks_done, starts)):
            await asyncio.gather(*starts)
        manager = CheckpointEngineManager(self.plan.generation.sync, self.trainers, replicas)
        limit = config.cluster.max_restarts * len(replicas)
        restarter = Restarter("sampler", self._replace, limit) if self._samplers else None
        players = self.plan.generation, self._players.names, self._players.replace
        routers = partial(RolloutPool, *players, config.cluster.max_restarts)
        size = config.rollout.tensor_parallel
        return SamplerPool(
            manager, size, restarter, self._probe(), routers if self._players.names else Router
        )

    def finish(self) -> None:
        """Have the workers end their engines and background saves, without waiting for them."""
        for group in (self.trainers, *self._samplers, *self._players.numbers):
            with suppress(BatonError):  # the group may have ended
                group.execute_all_async("finish")

    def _reserve(self) -> list[tuple[type, ResourcePool]]:
        """Each group's class and pool. The trainers come first."""
        size, wanted = self.plan.config.rollout.tensor_parallel, self.plan.devices
        trainers, rewarders = wanted.pop("cluster.trainers"), wanted["reward_model.workers"]
        pools: list[tuple[type, ResourcePool]] = [(LearnerWorker, self._runtime.pool(trainers))]
        try:
            replicas = self._runtime.pools(size, wanted["cluster.samplers"] // size)
            pools += [(SamplerWorker, pool) for pool in replicas]
            if rewarders:
                pools.append((RewardWorker, self._runtime.pool(rewarders)))
        except ClusterError as error:
            more = " and ".join(f"{n} more for {key}" for key, n in wanted.items() if n)
            if size > 1 and wanted["cluster.samplers"]:
                more += f", each sampler's {size} (rollout.tensor_parallel) on one node"
            raise ClusterError(
                f"The run wants {trainers} devices for cluster.trainers and {more}. {error}"
            ) from None
        return pools + [(RolloutWorker, pool) for pool in self._players.pools]

    def _start(self, pool: ResourcePool, cls: type) -> WorkerGroup:
        return self._checked(self._runtime.group(pool, cls, env=_ENVIRONMENT), cls)

    def _checked(self, group: WorkerGroup, cls: type) -> WorkerGroup:
        config = self.plan.config
        size = config.rollout.tensor_parallel
        samples = cls is (LearnerWorker if config.cluster.colocate else SamplerWorker)
        if samples and any(count % size for count in Counter(group.nodes).values()):
            raise ClusterError(
                f"rollout.tensor_parallel is {size}, but a sampler's devices would lie on several "
                "nodes. Lower it to a number that divides each node's free devices."
            )
        return group

    def _share_hosts(self, *groups: WorkerGroup) -> None:
        given, calls = os.environ.get("OMP_NUM_THREADS", ""), []
        for group in groups:
            on_node = Counter(group.nodes)
            counts = [max(self._processes[node], on_node[node]) for node in group.nodes]
            threads = [int(given) if given.isdigit() else None] * group.world_size
            calls.append(group.execute_all_async("own_process", counts, threads))
        for group, refs in zip(groups, calls, strict=True):
            group.resolve(refs)

    async def _start_engines(self, group: WorkerGroup) -> None:
        plan, rollout = self.plan, self.plan.config.rollout
        settings = EngineSettings(
            model=plan.config.model,
            dtype=self.placement.hardware.dtype,
            max_tokens=plan.workload.prompt_room + plan.max_response_tokens,
            cache_bytes=self.placement.cache_bytes,
            colocated=group is self.trainers,
            devices=(),
            kwargs=rollout.engine_kwargs,
            wants_routes=plan.config.train.replay_routing,
            has_images=plan.workload.has_images,
        )
        timeout_s = plan.config.cluster.timeout_s
        await start_engines(
            group, SamplerSpec(rollout.engine, settings, rollout.tensor_parallel, timeout_s)
        )

    async def _restart(self, pool: ResourcePool, cls: type, lost: WorkerGroup) -> WorkerGroup:
        def start() -> WorkerGroup:
            lost.close()
            group = self._start(pool, cls)
            if cls is not RolloutWorker:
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
            await self._start_engines(group)
        except BatonError:
            await asyncio.to_thread(group.close)
            raise
        self._samplers[group] = self._samplers.pop(lost)
        return group

    def _probe(self) -> Request | None:
        """Where a step may have no token of the present weights, these are checked instead."""
        plan, rollout = self.plan, self.plan.config.rollout
        if not rollout.max_lag:
            return None
        return Request(
            prompt_ids=plan.workload.shortest_prompt,
            max_tokens=min(_PROBE_TOKENS, plan.max_response_tokens),
            temperature=rollout.temperature,
            top_p=rollout.top_p,
            top_k=rollout.top_k,
            stop_ids=frozenset(),
            seed=0,
        )
