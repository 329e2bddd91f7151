"""Start a group's processes, give them their environment, and construct the workers."""

import os
import secrets
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.controller import distributed
from baton.controller.ray import environment
from baton.controller.ray.classes import RayClassWithInitArgs
from baton.controller.ray.host import host_class
from baton.controller.ray.pool import Slot
from baton.controller.ray.ranks import Ranks
from baton.errors import ClusterError


def start_processes(
    ranks: Ranks,
    slots: Sequence[Slot],
    recipe: RayClassWithInitArgs,
    *,
    share: float,
    prefix: str,
    detached: bool,
    env: Mapping[str, str],
) -> None:
    host, title = host_class(recipe.cls), recipe.cls.__name__
    for rank, slot in enumerate(slots):
        name = f"{prefix}{title}_{rank}"
        options = _options(recipe.options, slot, share, env)
        options |= {"name": name, "lifetime": "detached" if detached else None}
        try:
            ranks.actors.append(host.options(**options).remote())
        except ValueError as error:
            raise ClusterError(
                f"Ray cannot start the worker {name}: {error} Change the group's name_prefix or "
                "the class's options."
            ) from error
        ranks.actor_names.append(name)
        ranks.titles.append(f"Rank {rank} of {title} on {slot.address}")
    _identify(ranks)


def attach(ranks: Ranks, names: Sequence[str] | None, handles: Sequence[Any] | None) -> None:
    try:
        ranks.actors = list(handles or map(ray.get_actor, names or []))
    except ValueError as error:
        raise ClusterError(
            f"Not all of the workers {names} are alive in this cluster and namespace. Create the "
            "pool and the group with detached=True, and pass the group's worker_names."
        ) from error
    if not all(hasattr(actor, "_baton_call") for actor in ranks.actors):
        raise TypeError("These actors were not started by a RayWorkerGroup. Pass its `workers`.")
    ranks.actor_names = list(names or [])
    ranks.titles = [f"Rank {rank}" for rank in range(len(ranks.actors))]
    _identify(ranks)
    ranks.titles = [f"Rank {rank} on {each.address}" for rank, each in enumerate(ranks.identities)]
    ranks.variables = ranks.identities[0].variables


def construct_workers(
    ranks: Ranks,
    recipe: RayClassWithInitArgs,
    *,
    prefix: str,
    env: Mapping[str, str],
    master: tuple[str, int | str] | None,
    ports: Sequence[int],
) -> None:
    first = ranks.identities[0]
    if master is None:
        holding = ranks.actors[0]._baton_apply.remote(environment.hold_port, ports)
        master = first.address, ranks.start_step("start-up", [holding])[0]
    shared = {
        "WORLD_SIZE": str(len(ranks.actors)),
        "MASTER_ADDR": master[0],
        "MASTER_PORT": str(master[1]),
        "WG_PREFIX": prefix,
        "WG_BACKEND": "ray",
    }
    sources: list[Mapping[str, str | None]] = [env, os.environ, first.variables]
    if init_method := next(filter(None, (s.get(distributed.VARIABLE) for s in sources)), None):
        shared[distributed.VARIABLE] = distributed.for_group(init_method, secrets.token_hex(8))
    ranks.variables = shared

    on_node = Counter(identity.node for identity in ranks.identities)
    paths, interface = _own_import_paths(), os.environ.get(environment.GLOO_INTERFACE)
    prepared = []
    for rank, (actor, identity) in enumerate(zip(ranks.actors, ranks.identities, strict=True)):
        own = shared | {"RANK": str(rank), "RAY_LOCAL_WORLD_SIZE": str(on_node[identity.node])}
        prepared.append(actor._baton_apply.remote(environment.prepare, own, paths, interface))
    ranks.start_step("start-up", prepared)
    arguments = (recipe.args, recipe.kwargs)
    built = [actor._baton_construct.remote(recipe.cls, arguments) for actor in ranks.actors]
    ranks.start_step("__init__", built)


def _identify(ranks: Ranks) -> None:
    refs = [actor._baton_aside.remote(environment.identity) for actor in ranks.actors]
    ranks.identities = ranks.start_step("start-up", refs)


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
