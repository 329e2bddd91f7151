"""Worker groups on Ray: the classes that they hold, and the life of their actors."""

import copy
import inspect
import math
import os
import secrets
import sys
import threading
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, Self

import psutil
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.controller import distributed
from baton.controller.dispatch import REGISTRATION, materialize, methods_of, registration_of
from baton.controller.group import Calls, WorkerGroup
from baton.controller.ray import cluster
from baton.controller.ray.actor import (
    GLOO_INTERFACE,
    Identity,
    actor_class,
    hold_port,
    identity,
    open_meeting,
    prepare,
)
from baton.controller.ray.cluster import ensure_connected
from baton.controller.ray.pool import RayResourcePool, Slot
from baton.controller.ray.watch import CallWatcher
from baton.controller.worker import Worker, checked_environment
from baton.errors import ClusterError
from baton.support.retry import wait_until

_MIN_START_TIMEOUT_S = 120.0  # importing torch on a busy node is slow, but is no stall
_EXIT_TIMEOUT_S = 20.0
_REMEMBERED_CALLS = 8192
# A rank may wait in one collective through many of the driver's deadlines, while another reports
# progress. The driver can name the rank at fault and torch cannot, so torch must not be first.
_COLLECTIVE_PATIENCE = 20
_MAX_COLLECTIVE_TIMEOUT_S = 20 * 86400.0


class RayClassWithInitArgs:
    """A class, plain or `@ray.remote`, that each rank will construct with these arguments."""

    def __init__(self, cls: Any, *args: Any, **kwargs: Any) -> None:
        self.cls: type = getattr(cls, "__ray_actor_class__", cls)
        if not isinstance(self.cls, type):
            raise TypeError(f"{cls!r} is not a class. Pass the class, and then its arguments.")
        self.args = args
        self.kwargs = kwargs
        self.options: dict[str, Any] = dict(getattr(cls, "_default_options", {}))

    def update_options(self, options: Mapping[str, Any]) -> None:
        """Add Ray actor options. The pool decides the placement, CPUs and devices."""
        self.options.update(options)


class _Colocated(Worker):
    """Holds a worker for each role. A subclass has their methods, as `role_method`."""

    _roles: Mapping[str, type] = {}

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        for role, cls in self._roles.items():
            args, kwargs = materialize(arguments[role], deferred=False)
            self.fused_worker_dict[role] = cls(*args, **kwargs)
        for worker in self.fused_worker_dict.values():
            worker.fused_worker_dict = self.fused_worker_dict


def create_colocated_worker_cls(
    class_dict: Mapping[str, RayClassWithInitArgs],
) -> RayClassWithInitArgs:
    """One class that holds every role. `spawn` or `fuse` on its group gives each role its own."""
    members: dict[str, Any] = {"_roles": {role: each.cls for role, each in class_dict.items()}}
    for role, recipe in class_dict.items():
        for name, method in methods_of(recipe.cls).items():
            if f"{role}_{name}" in members:
                raise ValueError(
                    f"{role}_{name} would name a method of two roles. Rename the role {role}."
                )
            members[f"{role}_{name}"] = _forward(role, name, method)
    colocated = RayClassWithInitArgs(
        type("_".join(class_dict), (_Colocated,), members),
        {role: (recipe.args, recipe.kwargs) for role, recipe in class_dict.items()},
    )
    for recipe in class_dict.values():
        colocated.update_options(recipe.options)
    return colocated


create_colocated_worker_cls_fused = create_colocated_worker_cls


def _forward(role: str, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def plain(self: Worker, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.fused_worker_dict[role], name)(*args, **kwargs)

    async def awaited(self: Worker, /, *args: Any, **kwargs: Any) -> Any:
        return await plain(self, *args, **kwargs)

    forward = awaited if inspect.iscoroutinefunction(method) else plain
    setattr(forward, REGISTRATION, registration_of(method))
    return forward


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
        self.name_prefix = prefix = name_prefix or secrets.token_hex(3)
        self._ranks = ranks = RankActors(timeout_s)
        self._roles: Mapping[str, type] = getattr(recipe and recipe.cls, "_roles", {})
        self._aliases: Mapping[str, str] = {}  # in a role's group: its methods' full names
        self._bind(methods_of(recipe.cls) if recipe else {})

        if resource_pool is None and (worker_names or worker_handles):
            ensure_connected()
            ranks.attach(worker_names, worker_handles)
        elif resource_pool is None or recipe is None:
            raise ValueError(
                "A group needs resource_pool and ray_cls_with_init, or else the worker_names or "
                "worker_handles of living workers."
            )
        else:
            slots = resource_pool._reserved("STRICT_PACK" if bin_pack else "PACK")
            ranks.occupy(slots, resource_pool.max_colocate_count)
            share = math.floor(1e4 / resource_pool.max_colocate_count) / 1e4  # Ray's precision
            master = (master_addr, master_port) if master_addr and master_port else None
            ports = range(*master_port_range) if master_port_range else [0]
            try:
                ranks.start(slots, recipe, share, prefix, detached, env)
                ranks.construct(recipe, prefix, env, master, ports)
            except BaseException:
                ranks.close()
                raise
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
        ranks.start_step(phase, joining)

    def resolve(self, refs: Sequence[Any]) -> list[Any]:
        return self._ranks.resolve(refs)

    def close(self) -> None:
        self._ranks.close()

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


class RankActors:
    """The actors behind a group, which the groups of colocated roles share."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.actors: list[Any] = []
        self.actor_names: list[str] = []
        self.titles: list[str] = []  # as errors name them
        self.identities: list[Identity] = []
        self.variables: Mapping[str, str | None] = {}  # those that all ranks share
        self._closed = False
        self._begin_calling()

    def _begin_calling(self) -> None:
        self._caller = secrets.token_hex(8)
        self._sent: dict[int, int] = {}
        self._sending = threading.Lock()
        self._origins: OrderedDict[bytes, tuple[int, str]] = OrderedDict()
        self._vacate: Callable[[], object] = tuple

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if not k.startswith("_") or k == "_closed"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin_calling()  # a copy counts its own calls

    @property
    def start_timeout_s(self) -> float:
        return max(self.timeout_s, _MIN_START_TIMEOUT_S)

    def occupy(self, slots: Sequence[Slot], limit: int) -> None:
        """Count as a group on `slots`, until closed or dropped."""
        if (present := max(slot.workers for slot in slots)) >= limit:
            raise ClusterError(
                f"The pool has {present} groups, and its max_colocate_count of {limit} leaves no "
                f"room for {present + 1}. Close a group, or create the pool with a higher count."
            )
        _count(slots, 1)
        self._vacate = weakref.finalize(self, _count, slots, -1)

    def start(
        self,
        slots: Sequence[Slot],
        recipe: RayClassWithInitArgs,
        share: float,
        prefix: str,
        detached: bool,
        env: Mapping[str, str],
    ) -> None:
        """Start an empty actor in each slot, with `share` of its device."""
        cls, title = actor_class(recipe.cls), recipe.cls.__name__
        for rank, slot in enumerate(slots):
            name = f"{prefix}{title}_{rank}"
            options = _options(recipe.options, slot, share, env)
            options |= {"name": name, "lifetime": "detached" if detached else None}
            try:
                self.actors.append(cls.options(**options).remote())
            except ValueError as error:
                raise ClusterError(
                    f"Ray cannot start the worker {name}: {error} Change the group's name_prefix "
                    "or the class's options."
                ) from error
            self.actor_names.append(name)
            self.titles.append(f"Rank {rank} of {title} on {slot.address}")
        self._identify()

    def attach(self, names: Sequence[str] | None, handles: Sequence[Any] | None) -> None:
        """Take over living actors."""
        try:
            self.actors = list(handles or map(ray.get_actor, names or []))
        except ValueError as error:
            raise ClusterError(
                f"Not all of the workers {names} are alive in this cluster and namespace. Create "
                "the pool and the group with detached=True, and pass the group's worker_names."
            ) from error
        if not all(hasattr(actor, "_baton_call") for actor in self.actors):
            raise TypeError(
                "These actors were not started by a RayWorkerGroup. Pass its `workers`."
            )
        self.actor_names = list(names or [])
        self.titles = [f"Rank {rank}" for rank in range(len(self.actors))]
        self._identify()
        self.titles = [f"Rank {n} on {each.address}" for n, each in enumerate(self.identities)]
        self.variables = self.identities[0].variables

    def _identify(self) -> None:
        refs = [actor._baton_aside.remote(identity) for actor in self.actors]
        self.identities = self.start_step("start-up", refs)

    def construct(
        self,
        recipe: RayClassWithInitArgs,
        prefix: str,
        env: Mapping[str, str],
        master: tuple[str, int | str] | None,
        ports: Sequence[int],
    ) -> None:
        """Give the processes their environment, and only then import and construct the workers."""
        first = self.identities[0]
        if master is None:
            holding = self.actors[0]._baton_apply.remote(hold_port, ports)
            master = first.address, self.start_step("start-up", [holding])[0]
        self.variables = shared = {
            "WORLD_SIZE": str(len(self.actors)),
            "MASTER_ADDR": master[0],
            "MASTER_PORT": str(master[1]),
            "WG_PREFIX": prefix,
            "WG_BACKEND": "ray",
        }
        sources: list[Mapping[str, str | None]] = [env, os.environ, first.variables]
        if init_method := next(filter(None, (s.get(distributed.VARIABLE) for s in sources)), None):
            shared[distributed.VARIABLE] = distributed.for_group(init_method, secrets.token_hex(8))

        on_node = Counter(each.node for each in self.identities)
        paths, interface = _own_import_paths(), os.environ.get(GLOO_INTERFACE)
        prepared = []
        for rank, (actor, each) in enumerate(zip(self.actors, self.identities, strict=True)):
            own = shared | {"RANK": str(rank), "RAY_LOCAL_WORLD_SIZE": str(on_node[each.node])}
            prepared.append(actor._baton_apply.remote(prepare, own, paths, interface))
        self.start_step("start-up", prepared)
        arguments = (recipe.args, recipe.kwargs)
        built = [actor._baton_construct.remote(recipe.cls, arguments) for actor in self.actors]
        self.start_step("__init__", built)

    def submit(self, method: str, calls: Calls, returns: int = 1) -> list[Any]:
        self.check_open(method)
        refs = []
        with self._sending:
            for rank, arguments in calls.items():
                number = self._sent.get(rank, 0)
                request = (self._caller, number, method, arguments)
                call = self.actors[rank]._baton_call
                call = call if returns == 1 else call.options(num_returns=returns)
                refs.append(call.remote(request))
                self._sent[rank] = number + 1  # only now: a rank would wait for a call never sent
        return refs

    def remember(self, method: str, calls: Calls, refs: Sequence[Any]) -> None:
        """Keep what `resolve` needs to name a rank, without keeping the results alive."""
        for rank, ref in zip(calls, refs, strict=True):
            self._origins[ref.binary()] = (rank, method)
        while len(self._origins) > _REMEMBERED_CALLS:
            self._origins.popitem(last=False)

    def resolve(self, refs: Sequence[Any]) -> list[Any]:
        self.check_open("resolve")
        known = {ref: self._origins[ref.binary()] for ref in refs if ref.binary() in self._origins}
        methods = " or ".join(dict.fromkeys(method for _, method in known.values()))
        ranks = {ref: rank for ref, (rank, _) in known.items()}
        values = dict(zip(ranks, self.watch(methods, ranks).wait(), strict=True))
        if others := [ref for ref in refs if ref not in known]:
            try:
                values.update(zip(others, ray.get(others, timeout=self.timeout_s), strict=True))
            except ray.exceptions.GetTimeoutError:
                raise ClusterError(
                    f"Results that another group owes have not come in {self.timeout_s:g} s. "
                    "Resolve them through that group, which can name the rank."
                ) from None
        return [values[ref] for ref in refs]

    def watch(
        self, method: str, ranks: Mapping[Any, int], timeout_s: float | None = None
    ) -> CallWatcher:
        return CallWatcher(self.actors, self.titles, method, ranks, timeout_s or self.timeout_s)

    def start_step(self, phase: str, refs: Sequence[Any]) -> list[Any]:
        """Wait for one step of starting up, whose `refs` are by rank."""
        ranks = {ref: rank for rank, ref in enumerate(refs)}
        return self.watch(phase, ranks, self.start_timeout_s).wait()

    def check_open(self, method: str) -> None:
        cluster.check_alive()
        # Without a connection, Ray would start a new cluster to make the call.
        if self._closed or not ray.is_initialized():
            state = "the group is closed" if self._closed else "Ray has been shut down"
            raise ClusterError(f"Cannot call {method}: {state}. Create a new group.")

    def close(self) -> None:
        was_open, self._closed = not self._closed, True
        self._vacate()
        if not was_open or not self.actors or not cluster.is_up():
            return
        init_method = self.variables.get(distributed.VARIABLE) or ""
        if init_method.startswith("file:"):
            removal = self.actors[0]._baton_aside.remote(distributed.remove_file, init_method)
            ray.wait([removal], timeout=2)
        for actor in self.actors:
            ray.kill(actor)
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        for actor in self.actors:
            with suppress(ray.exceptions.RayError):  # which is the sign that it has gone
                while (left_s := deadline - time.monotonic()) > 0:
                    ray.get(actor._baton_status.remote(""), timeout=left_s)
        # Ray gives an actor up a moment before its process, and so its device memory, has gone.
        with suppress(TimeoutError):
            left_s = deadline - time.monotonic()
            wait_until(lambda: not any(map(_runs_here, self.identities)), left_s, "exit", 0.01)
        distributed.remove_file(init_method)  # in case that rank 0 could not


def _count(slots: Sequence[Slot], change: int) -> None:
    for slot in slots:
        slot.workers += change


def _runs_here(rank: Identity) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(rank.pid)
        return abs(process.create_time() - rank.started_at) < 0.01 and cluster.is_running(process)
    return False


def _options(
    given: Mapping[str, Any], slot: Slot, share: float, env: Mapping[str, str]
) -> dict[str, Any]:
    # The slot is the reservation, and a restarted actor would have lost its worker.
    options = {**given, "num_cpus": 0, "num_gpus": 0, "max_restarts": 0, "max_task_retries": 0}
    options.pop("concurrency_groups", None)
    options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(
        slot.placement_group, slot.bundle
    )
    if slot.resource == "GPU":
        options["num_gpus"] = share
    elif slot.resource != "CPU":
        options["resources"] = {**(given.get("resources") or {}), slot.resource: share}
    if env:
        runtime_env = given.get("runtime_env") or {}
        variables = {**runtime_env.get("env_vars", {}), **env}
        options["runtime_env"] = {**runtime_env, "env_vars": variables}
    return options


def _own_import_paths() -> list[str]:
    """Where the driver finds the user's modules. Each node has its own installed packages."""
    installed = (sys.prefix, sys.base_prefix)
    return [
        path
        for path in map(os.path.abspath, sys.path)
        if "-packages" not in path and not path.startswith(tuple(f"{p}/lib" for p in installed))
    ]
