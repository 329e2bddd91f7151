"""`baton doctor`: try what a run needs of this machine and of the cluster, and say what to fix."""

import os
import platform
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Self

from baton import device
from baton.controller import Dispatch, Worker, WorkerGroup, register
from baton.controller.resources import Node, ResourcePool
from baton.controller.runtime import open_runtime
from baton.device import ACCELERATORS
from baton.errors import BatonError, WorkerError
from baton.support.plugins import extra_command

_PACKAGES = {"baton": "baton-rl", "torch": "torch", "transformers": "transformers"}
_ELEMENTS = 2**18
_EXTRAS = {"ray": ("ray", "tensordict"), "datasets": ("datasets",)}
_TIMEOUT_S = 60.0
Say = Callable[[str, str], None]  # a topic, and a line about it


@dataclass(frozen=True, slots=True)
class Installation:
    """What one process has: its packages' versions and its device."""

    versions: dict[str, str | None]
    resource: str  # Ray's name for the device that torch uses
    device: str

    @classmethod
    def here(cls) -> Self:
        from baton.device.hardware import Hardware

        versions = {name: installed(package) for name, package in _PACKAGES.items()}
        hardware, module = Hardware.here("auto"), device.get_torch_device()
        text = f"{hardware}, {hardware.free / 2**30:.1f} GiB free"
        if device.get_resource_name() != "CPU":
            text += f" ({module.device_count()} x {module.get_device_name(hardware.device)})"
        versions["Python"] = platform.python_version()
        return cls(versions, device.get_resource_name(), text)


class DoctorWorker(Worker):
    """Tells what its process has, and joins a trial collective."""

    @register(Dispatch.ONE_TO_ALL)
    def facts(self) -> Installation:
        return Installation.here()

    @register(Dispatch.ONE_TO_ALL)
    def add_up(self) -> tuple[str, list[int]]:
        """The back end, and the distinct values in the sum of each rank's `rank + 1`."""
        import torch

        from baton.device.hardware import get_device

        values = torch.full((_ELEMENTS,), self.rank + 1, device=get_device())
        torch.distributed.all_reduce(values)
        return device.get_nccl_backend(), sorted(set(values.tolist()))


def installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def examine(address: str | None, workers: int | None, say: Say) -> list[str]:
    """Report through `say`, and return the problems, each with its fix."""
    problems: list[str] = []
    try:
        # `extend` keeps what was found before an error.
        problems.extend(_examine(address or os.environ.get("RAY_ADDRESS"), workers, say))
    except BatonError as error:
        problems.append(str(error))
    except Exception as error:  # a broken installation is what this command is for
        problems.append(
            f"The check stopped at {type(error).__name__}: {error}. Look for a broken package "
            "with `pip check`, and install it again."
        )
    return problems


def _examine(address: str | None, workers: int | None, say: Say) -> Iterator[str]:
    here = Installation.here()
    say("versions", _listed(here.versions))
    say("device", here.device)
    for extra, packages in _EXTRAS.items():
        found = {package: installed(package) for package in packages}
        needs_hint = here.versions["baton"] and not all(found.values())
        say("extra", _listed(found) + (f". Run: {extra_command(extra)}" if needs_hint else ""))
    if missing := [name for name, number in here.versions.items() if number is None]:
        yield f"This machine lacks {' and '.join(missing)}. In a clone of baton: pip install ."
    if find_spec("ray") is None and not address and workers is None:
        say("cluster", "none: without Ray, baton trains in one process (cluster.runtime=local)")
        return

    with (
        open_runtime("ray", address=address, timeout_s=_TIMEOUT_S) as runtime,
        ExitStack() as stack,
    ):
        is_embedded = not address or address == "local"
        say("cluster", "embedded, on this machine alone" if is_embedded else f"at {address}")
        nodes = runtime.describe()
        kinds = (kind.resource for kind in ACCELERATORS)
        resource = next((name for name in kinds if any(n.total.get(name) for n in nodes)), "CPU")
        for node in nodes:
            free = f"{node.free.get(resource, 0):g} of {node.total.get(resource, 0):g}"
            say("node", f"{node.address}: {free} {resource}s free")
        if workers is None and resource == "CPU" and len(nodes) > 1:
            pool = _on_each_node(nodes, stack)
        else:
            pool = runtime.pool(workers or _default_size(nodes, resource, is_embedded))
        group = stack.enter_context(runtime.group(pool, DoctorWorker))
        addresses = {node.id: node.address for node in runtime.describe()}
        places = [addresses.get(node, node) for node in group.nodes]
        facts = group.facts()
        for node_id, count in Counter(group.nodes).items():
            first = group.nodes.index(node_id)
            ranks = f"ranks {first} to {first + count - 1}" if count > 1 else f"rank {first}"
            say("workers", f"{ranks} on {places[first]}: {facts[first].device}")
        yield from dict.fromkeys(_differences(here, facts, places, resource))
        # Ranks on different kinds of device would each wait in a back end of their own.
        if len({each.resource for each in facts}) == 1:
            yield from _try_collective(group, places, say)


def _default_size(nodes: Sequence[Node], resource: str, is_embedded: bool) -> int:
    total = sum(int(node.total.get(resource, 0)) for node in nodes)
    if resource != "CPU":
        return total
    return 1 if total < 2 and not is_embedded else 2


def _on_each_node(nodes: Sequence[Node], stack: ExitStack) -> ResourcePool:
    """A runtime packs its pools, and so would take every core before it reached the last node."""
    from baton.controller.ray import RayResourcePool

    cpus = [int(node.total["CPU"]) for node in nodes if node.total.get("CPU", 0) >= 1]
    counts = [1] * len(cpus) if len(cpus) > 1 else [2 if sum(cpus) > 1 else 1]
    pool = RayResourcePool(counts, use_gpu=False)
    stack.callback(pool.release)
    return pool


def _differences(
    here: Installation, facts: Sequence[Installation], places: Sequence[str], resource: str
) -> Iterator[str]:
    for there, place in zip(facts, places, strict=True):
        for name, wanted in here.versions.items():
            found, first = there.versions.get(name), facts[0].versions.get(name)
            # A driver needs no device, so its build of torch may differ, but not the workers'.
            if _release(found) != _release(wanted):
                other = f"the driver has {wanted or 'none'}"
            elif found != first and _release(found) == _release(first):
                other = f"node {places[0]} has {first}"
            else:
                continue
            yield (
                f"Node {place} has {name} {found or 'missing'}, but {other}. Install the same "
                "version on both, and start Ray from that environment."
            )
        if there.resource != resource and resource != "CPU":
            yield (
                f"Ray gives {resource}s to the workers on {place}, but torch uses none. Install a "
                "build of torch for that device, and check the node's driver."
            )
        elif there.resource != resource:
            yield (
                f"torch finds {there.resource}s on {place}, but Ray counts none, so workers would "
                "share one. Start Ray there with --num-gpus or --resources."
            )


def _try_collective(group: WorkerGroup, places: Sequence[str], say: Say) -> Iterator[str]:
    try:
        group.init_process_group()
        answers = group.add_up()
    except WorkerError as error:
        summary = str(error).splitlines()[0].rstrip(".")
        yield f"{summary}." + (
            ""
            if isinstance(getattr(error, "cause", None), BatonError)  # which names its own fix
            else " Let the nodes reach each other on any port, and name the network interface in "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME before starting Ray."
        )
        return
    size = group.world_size
    expected = size * (size + 1) // 2
    for rank, (backend, values) in enumerate(answers):
        if values != [expected]:
            yield (
                f"Rank {rank} on {places[rank]} got {values[:4]} from a {backend} sum that should "
                f"give {expected}. Do not train there before its device and network are checked."
            )
            return
    say("sum", f"correct on {size} rank{'s' * (size > 1)} over {answers[0][0]}")


def _listed(versions: Mapping[str, str | None]) -> str:
    return ", ".join(f"{name} {number or 'missing'}" for name, number in versions.items())


def _release(number: str | None) -> str:
    return (number or "").partition("+")[0]
