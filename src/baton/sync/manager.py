"""The driver's handle on a trainer and the replicas that follow its weights."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Iterable
from typing import Any, Self

from baton.controller import WorkerGroup
from baton.errors import ConfigError, SyncError, WorkerError
from baton.sync.channel import ReplicaHealth
from baton.sync.config import CheckpointEngineConfig, SyncBackend
from baton.sync.transfer import WeightTransfer

log = logging.getLogger(__name__)


class WeightSyncManager:
    """Keeps the replicas' weights in step with the trainer's.

    `trainer` is a group of `WeightSender`s, and each replica a group of `WeightReceiver`s. Await
    `update_weights`, `sleep_replicas` and `wake_up_replicas` where an event loop is running.
    Elsewhere they are plain calls.
    """

    def __init__(
        self,
        backend: str | CheckpointEngineConfig = "auto",
        trainer: WorkerGroup | None = None,
        replicas: Iterable[WorkerGroup] = (),
        *,
        config: CheckpointEngineConfig | None = None,  # verl's newer names
        actor_wg: WorkerGroup | None = None,
    ) -> None:
        chosen = config or backend
        if not isinstance(chosen, CheckpointEngineConfig):
            chosen = CheckpointEngineConfig(backend=chosen)
        self.trainer = _checked(trainer or actor_wg, "The trainer", "sync_offer", "WeightSender")
        self.replicas: list[WorkerGroup] = []
        self.lost: dict[WorkerGroup, WorkerError] = {}
        self._backend = SyncBackend(chosen)
        self._transfer = WeightTransfer(self.trainer, self._backend)
        self._version = -1
        self._turn = asyncio.Lock()
        self._runner: asyncio.Runner | None = None
        self.add_replicas(replicas)

    def add_replicas(self, replicas: Iterable[WorkerGroup]) -> None:
        """They get their weights at the next update."""
        for replica in replicas:
            _checked(replica, "A replica", "sync_expect", "WeightReceiver")
            if self._backend.name == "naive" and replica is not self.trainer:
                raise ConfigError(
                    "The sync back end naive has each trainer fill itself, but a replica is "
                    "another group. Pass replicas=[trainer], or use the back end auto."
                )
            if replica not in self.replicas:
                self.replicas.append(replica)

    def remove_replicas(self, replicas: Iterable[WorkerGroup]) -> None:
        leaving = set(replicas)
        self._transfer.drop_copies(leaving.intersection(self.replicas))
        self.replicas = [replica for replica in self.replicas if replica not in leaving]

    def update_weights(self, global_steps: int | None = None) -> Any:
        """Give every replica the trainer's weights, and return `bytes`, `buckets` and `seconds`.

        Those are what travelled. The weights' version is `global_steps`, or else one more than
        the last, beginning with 0.
        """
        return self._run(self._update(global_steps))

    def sleep_replicas(self) -> Any:
        return self._run(self._tell("sync_sleep", "go to sleep"))

    def wake_up_replicas(self) -> Any:
        return self._run(self._tell("sync_wake_up", "wake up"))

    def close(self) -> None:
        """Free the buffers, the copies and the transport. The worker groups stay as they are."""
        self._transfer.close(self.replicas)
        if self._runner is not None and asyncio._get_running_loop() is None:
            self._runner.close()
            self._runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _update(self, version: int | None) -> dict[str, Any]:
        async with self._turn:
            started, health = time.perf_counter(), ReplicaHealth(self.trainer, self.replicas)
            self.lost = {}
            if not health.replicas:
                raise SyncError("There is no replica to update. Call add_replicas() first.")
            self._version = self._version + 1 if version is None else version
            try:
                plans = await self._transfer.run(health, self._version)
            finally:
                self._drop(health)
            health.raise_faults(f"take version {self._version} of the weights")
            buckets = [bucket for plan in plans for bucket in plan.buckets()]
            return {
                "bytes": sum(piece.nbytes for bucket in buckets for piece in bucket),
                "buckets": len(buckets),
                "seconds": time.perf_counter() - started,
            }

    async def _tell(self, method: str, action: str) -> None:
        async with self._turn:
            health = ReplicaHealth(self.trainer, self.replicas)
            await health.each(health.replicas, lambda replica: replica.call(method))
            self._drop(health)
            health.raise_faults(action)

    def _drop(self, health: ReplicaHealth) -> None:
        for replica, error in health.lost.items():
            log.warning(f"Replica {health.replicas.index(replica)} is lost. {error}")
        self.lost |= health.lost
        self.remove_replicas(health.lost)

    def _run(self, work: Coroutine[Any, Any, Any]) -> Any:
        if asyncio._get_running_loop() is not None:
            return work
        if self._runner is None:  # kept, as a local worker's queues and tasks belong to one loop
            self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        return self._runner.run(work)


def _checked(group: Any, role: str, method: str, base: str) -> WorkerGroup:
    if not isinstance(group, WorkerGroup) or not hasattr(group, method):
        raise TypeError(f"{role} is {group!r}. Give a worker group whose class is a {base}.")
    return group
