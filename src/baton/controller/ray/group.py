"""Worker groups on Ray, and starting several side by side."""

import copy
import math
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any, Self

from baton.controller import distributed
from baton.controller.dispatch import (
    methods_of,
)
from baton.controller.group import Calls, WorkerGroup
from baton.controller.ray import cluster
from baton.controller.ray.actor import (
    open_meeting,
)
from baton.controller.ray.classes import RayClassWithInitArgs
from baton.controller.ray.cluster import ensure_connected
from baton.controller.ray.pool import RayResourcePool, Slot
from baton.controller.ray.ranks import EXIT_TIMEOUT_S, RankActors, Startup
from baton.controller.ray.watch import CallWatcher, how_far
from baton.controller.worker import checked_environment
from baton.support import progress

# A rank may wait in one collective through many of the driver's deadlines, while another reports
# progress. The driver can name the rank at fault and torch cannot, so torch must not be first.
_COLLECTIVE_PATIENCE = 20
_MAX_COLLECTIVE_TIMEOUT_S = 20 * 86400.0


class RayWorkerGroup(WorkerGroup):
    """One worker in each slot of a pool. It returns once their constructors have run.

    A call that gives neither a result nor progress for `timeout_s` raises `WorkerError`.
    """

    def __init__(
        self,
        resource_pool: RayResourcePool | None = None,
        ray_cls_with_init: RayClassWithInitArgs | None = None,
        bin_pack: bool = True,
        name_prefix: str | None = None,
        detached: bool = False,
        worker_names: Sequence[str] | None = None,
        worker_handles: Sequence[Any] | None = None,
        *,
        timeout_s: float = 1800.0,
        worker_env: Mapping[str, str] | None = None,
        device_name: str | None = None,  # the cluster decides
        master_addr: str | None = None,
        master_port: int | str | None = None,
        master_port_range: Sequence[int] | None = None,
    ) -> None:
        env = checked_environment(worker_env)
        if (master_addr is None) != (master_port is None):
            raise ValueError(
                "Only one of master_addr and master_port is set. Give both or neither."
            )
        if not timeout_s > 0:
            raise ValueError(f"timeout_s is {timeout_s}. Give a positive number of seconds.")
        recipe = ray_cls_with_init
        if recipe is not None and not isinstance(recipe, RayClassWithInitArgs):
            raise TypeError(f"ray_cls_with_init is {recipe!r}. Wrap it in RayClassWithInitArgs.")
        self._begin(recipe, name_prefix, timeout_s)
        if resource_pool is None and (worker_names or worker_handles):
            ensure_connected()
            self._ranks.attach(worker_names, worker_handles)
            self.nodes = [each.node for each in self._ranks.identities]
        elif resource_pool is None or recipe is None:
            raise ValueError(
                "A group needs resource_pool and ray_cls_with_init, or else the worker_names or "
                "worker_handles of living workers."
            )
        else:
            slots = resource_pool._reserved("STRICT_PACK" if bin_pack else "PACK")
            master = (master_addr, master_port) if master_addr and master_port else None
            ports = range(*master_port_range) if master_port_range else [0]
            limit, kinds = resource_pool.max_colocate_count, cluster.accelerators()
            startup = self._startup(slots, limit, recipe, env, kinds, detached, master, ports)
            _start_side_by_side([self], [startup])

    def _begin(
        self, recipe: RayClassWithInitArgs | None, name_prefix: str | None, timeout_s: float
    ) -> None:
        self.name_prefix = name_prefix or secrets.token_hex(3)
        self._ranks = RankActors(timeout_s)
        self._roles: Mapping[str, type] = getattr(recipe and recipe.cls, "_roles", {})
        self._aliases: Mapping[str, str] = {}  # in a role's group: its methods' full names
        self._bind(methods_of(recipe.cls) if recipe else {})

    def _startup(
        self,
        slots: Sequence[Slot],
        max_colocate_count: int,
        recipe: RayClassWithInitArgs,
        env: Mapping[str, str],
        accelerators: Sequence[str],
        detached: bool = False,
        master: tuple[str, int | str] | None = None,
        ports: Sequence[int] = (0,),
    ) -> Startup:
        ranks, prefix = self._ranks, self.name_prefix
        ranks.occupy(slots, max_colocate_count)
        share = math.floor(1e4 / max_colocate_count) / 1e4  # Ray's precision
        yield from ranks.start(slots, recipe, share, prefix, detached, env)
        yield from ranks.construct(recipe, prefix, env, master, ports, accelerators)
        self.nodes = [each.node for each in ranks.identities]

    @classmethod
    def from_detached(
        cls,
        name_prefix: str | None = None,
        worker_names: Sequence[str] | None = None,
        worker_handles: Sequence[Any] | None = None,
        ray_cls_with_init: RayClassWithInitArgs | None = None,
        **kwargs: Any,
    ) -> Self:
        """A group over living workers. `ray_cls_with_init` gives it their registered methods."""
        return cls(
            ray_cls_with_init=ray_cls_with_init,
            name_prefix=name_prefix,
            worker_names=worker_names,
            worker_handles=worker_handles,
            **kwargs,
        )

    @property
    def workers(self) -> list[Any]:
        return self._ranks.actors

    @property
    def pids(self) -> list[int]:
        return [each.pid for each in self._ranks.identities]

    @property
    def worker_names(self) -> list[str]:
        return self._ranks.actor_names

    @property
    def master_address(self) -> str | None:
        return self._ranks.variables["MASTER_ADDR"]

    @property
    def master_port(self) -> str | None:
        return self._ranks.variables["MASTER_PORT"]

    @property
    def timeout_s(self) -> float:
        return self._ranks.timeout_s

    def spawn(self, prefix_set: Iterable[str]) -> dict[str, Self]:
        """For each colocated role, a group with that role's methods over the same processes."""
        groups = {}
        for role in prefix_set:
            if role not in self._roles:
                raise ValueError(
                    f"The group has no role {role!r}, only {list(self._roles)}. Name a key that "
                    "was given to create_colocated_worker_cls."
                )
            methods = methods_of(self._roles[role])
            groups[role] = group = copy.copy(self)
            group._aliases = {name: f"{role}_{name}" for name in methods}
            group._bind(methods)
        return groups

    def fuse(self, prefix_set: Iterable[str]) -> None:
        """Make each role's group an attribute: `group.role.method()`."""
        vars(self).update(self.spawn(prefix_set))

    def init_process_group(self) -> None:
        ranks, phase = self._ranks, "init_process_group"
        ranks.check_open(phase)
        timeout_s = min(_COLLECTIVE_PATIENCE * ranks.start_timeout_s, _MAX_COLLECTIVE_TIMEOUT_S)
        for actor in ranks.actors[1:]:  # while rank 0 does the same
            actor._baton_apply.remote(import_module, "torch.distributed")
        opening = ranks.actors[0]._baton_apply.remote(open_meeting, timeout_s)
        (url,) = ranks.start_step(phase, [opening])
        joining = [
            actor._baton_apply.remote(distributed.join, url, rank, self.world_size, timeout_s)
            for rank, actor in enumerate(ranks.actors)
        ]
        with progress.phase("Connecting the workers", partial(how_far, joining)):
            ranks.start_step(phase, joining)

    def resolve(self, refs: Sequence[Any]) -> list[Any]:
        return self._ranks.resolve(refs)

    def close(self) -> None:
        close_groups([self])

    async def call_storing(self, rank: int, method: str, /, *args: Any) -> tuple[Any, Any]:
        [(ref, stored)] = self._ranks.submit(method, {rank: (args, {})}, returns=2)
        [value] = await self._ranks.watch(method, {ref: rank}).wait_async()
        return value, stored

    def _submit(self, method: str, calls: Calls) -> list[Any]:
        method = self._aliases.get(method, method)
        refs = self._ranks.submit(method, calls)
        self._ranks.remember(method, calls, refs)
        return refs

    def _run(self, method: str, calls: Calls) -> list[Any]:
        return self._watch(method, calls).wait()

    async def _run_async(self, method: str, calls: Calls, *, blocking: bool = True) -> list[Any]:
        if not blocking:
            return self._submit(method, calls)
        return await self._watch(method, calls).wait_async()

    def _watch(self, method: str, calls: Calls) -> CallWatcher:
        method = self._aliases.get(method, method)
        refs = self._ranks.submit(method, calls)
        return self._ranks.watch(method, dict(zip(refs, calls, strict=True)))


def start_groups(
    pools: Sequence[RayResourcePool],
    classes: Sequence[type],
    worker_env: Mapping[str, str] | None,
    timeout_s: float,
) -> list[RayWorkerGroup]:
    """A group for each pool and class, in the time that one group of all their ranks would take."""
    reserved = [pool._reserved() for pool in pools]
    env, kinds = checked_environment(worker_env), cluster.accelerators()
    groups, startups = [], []
    for pool, slots, cls in zip(pools, reserved, classes, strict=True):
        group, recipe = RayWorkerGroup.__new__(RayWorkerGroup), RayClassWithInitArgs(cls)
        group._begin(recipe, None, timeout_s)
        groups.append(group)
        startups.append(group._startup(slots, pool.max_colocate_count, recipe, env, kinds))
    _start_side_by_side(groups, startups)
    return groups


def _start_side_by_side(groups: Sequence[RayWorkerGroup], startups: Sequence[Startup]) -> None:
    """Every group's calls are under way while any is waited for. If one fails, all are closed."""
    try:
        steps = list(map(next, startups))
        while steps:
            refs = [ref for _, own in steps for ref in own]
            with progress.phase(steps[0][0], partial(how_far, refs)):
                steps = [step for each in startups if (step := next(each, None))]
    except BaseException:
        close_groups(groups)
        raise


def close_groups(groups: Sequence[RayWorkerGroup]) -> None:
    """End all their workers, and only then wait until they are gone."""
    ending = [group._ranks for group in groups if group._ranks.kill()]
    deadline = time.monotonic() + EXIT_TIMEOUT_S
    for ranks in ending:
        ranks.await_exit(deadline)
