"""The life of a group's actors: start them, send them calls, and end them."""

import os
import secrets
import sys
import threading
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.controller import distributed
from baton.controller.dispatch import (
    Deferred,
    is_ref,
)
from baton.controller.group import Calls
from baton.controller.ray import cluster, unreserved
from baton.controller.ray.actor import (
    GLOO_INTERFACE,
    Identity,
    actor_class,
    hold_port,
    identity,
    prepare,
)
from baton.controller.ray.classes import RayClassWithInitArgs
from baton.controller.ray.pool import Slot
from baton.controller.ray.watch import CallWatcher
from baton.errors import ClusterError
from baton.support.retry import wait_until

_MIN_START_TIMEOUT_S = 120.0  # importing torch on a busy node is slow, but is no stall
EXIT_TIMEOUT_S = 20.0
_REMEMBERED_CALLS = 8192
_MANY_RANKS = 8  # from here on, an argument that all get is stored once
_SHORT = 1000  # characters

# Sends the calls of one step of starting up, yields what it is with their refs, and then waits.
Startup = Iterator[tuple[str, list[Any]]]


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
    ) -> Startup:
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
        yield "Starting the workers' processes", (refs := self._ask_identities())
        self.identities = self.start_step("start-up", refs)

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
        self.identities = self.start_step("start-up", self._ask_identities())
        self.titles = [f"Rank {n} on {each.address}" for n, each in enumerate(self.identities)]
        self.variables = self.identities[0].variables

    def _ask_identities(self) -> list[Any]:
        return [actor._baton_aside.remote(identity) for actor in self.actors]

    def construct(
        self,
        recipe: RayClassWithInitArgs,
        prefix: str,
        env: Mapping[str, str],
        master: tuple[str, int | str] | None,
        ports: Sequence[int],
        accelerators: Sequence[str],
    ) -> Startup:
        """Give the processes their environment, and only then import and construct the workers."""
        first = self.identities[0]
        if master is None:
            holding = self.actors[0]._baton_apply.remote(hold_port, ports)
            yield "Finding ports for the workers", [holding]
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
            prepared.append(actor._baton_apply.remote(prepare, own, paths, interface, accelerators))
        yield "Preparing the workers", prepared
        self.start_step("start-up", prepared)
        arguments = (recipe.args, recipe.kwargs)
        built = [actor._baton_construct.remote(recipe.cls, arguments) for actor in self.actors]
        yield "Importing the workers' code", built
        self.start_step("__init__", built)

    def submit(self, method: str, calls: Calls, returns: int = 1) -> list[Any]:
        self.check_open(method)
        refs, calls = [], _stored_once(calls) if len(calls) >= _MANY_RANKS else calls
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

    def kill(self) -> bool:
        """Close the group. Returns whether there are processes to wait for."""
        was_open, self._closed = not self._closed, True
        self._vacate()
        if not was_open or not self.actors or not cluster.is_up():
            return False
        init_method = self.variables.get(distributed.VARIABLE) or ""
        if init_method.startswith("file:"):
            removal = self.actors[0]._baton_aside.remote(distributed.remove_file, init_method)
            ray.wait([removal], timeout=2)
        for actor in self.actors:
            ray.kill(actor)
        return True

    def await_exit(self, deadline: float) -> None:
        for actor in self.actors:
            with suppress(ray.exceptions.RayError):  # which is the sign that it has gone
                while (left_s := deadline - time.monotonic()) > 0:
                    ray.get(actor._baton_status.remote(""), timeout=left_s)
        # Ray gives an actor up a moment before its process, and so its device memory, has gone.
        with suppress(TimeoutError):
            left_s = deadline - time.monotonic()
            wait_until(lambda: not any(map(_runs_here, self.identities)), left_s, "exit", 0.01)
        # In case that rank 0 could not.
        distributed.remove_file(self.variables.get(distributed.VARIABLE) or "")


def _stored_once(calls: Calls) -> Calls:
    """The calls with a ref for each argument that all have, which Ray would copy for each."""
    uses = Counter(id(v) for args, kwargs in calls.values() for v in (*args, *kwargs.values()))
    refs: dict[int, Any] = {}

    def sent(value: Any) -> Any:
        is_short = isinstance(value, str | bytes) and len(value) < _SHORT
        is_plain = is_short or isinstance(value, int | float | Deferred | None) or is_ref(value)
        if is_plain or uses[id(value)] < _MANY_RANKS:
            return value
        if id(value) not in refs:
            refs[id(value)] = ray.put(value)
        return refs[id(value)]

    return {
        rank: (list(map(sent, args)), {key: sent(value) for key, value in kwargs.items()})
        for rank, (args, kwargs) in calls.items()
    }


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
    if slot.placement_group is None:
        options["scheduling_strategy"] = unreserved.scheduling_strategy(slot)
        env = {**env, **unreserved.VARIABLES}
    elif slot.resource == "GPU":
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
