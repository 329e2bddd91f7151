"""Notice at once when an embedded cluster loses a process that it cannot do without.

Ray takes half a minute to miss its raylet. Without its GCS, calls block, and after a minute Ray
ends the driver's process. So nothing may ask a lost cluster for anything.
"""

import asyncio
import re
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import ray
from ray._private import ray_constants

from baton.controller.runtime import ClusterLostError

_VITAL = {ray_constants.PROCESS_TYPE_GCS_SERVER: "GCS", ray_constants.PROCESS_TYPE_RAYLET: "raylet"}
# The raylet follows these, but ends its workers first. Each takes a title once it has started.
_AGENT = re.compile(r"^ray::\w+Agent|/(dashboard/agent|runtime_env/agent/main)\.py$")

_processes: dict[str, subprocess.Popen[bytes]] = {}
_agents: list[psutil.Process] = []


@contextmanager
def watching(node: Any) -> Iterator[None]:
    """Whatever error comes of a loss, the one that leaves this context names the loss."""
    for kind, name in _VITAL.items():
        _processes[name] = node.all_processes[kind][0].process
    with suppress(psutil.Error):
        children = psutil.Process(_processes["raylet"].pid).children()
        _agents.extend(each for each in children if any(map(_AGENT.search, each.cmdline()[:3])))
    try:
        yield
    except (Exception, asyncio.CancelledError):
        check()
        raise


def forget() -> None:
    _processes.clear()
    _agents.clear()


def loss() -> str | None:
    for name, process in list(_processes.items()):
        if (status := process.poll()) is not None:
            how = f"status {status}" if status >= 0 else signal.Signals(-status).name
            return f"its {name} ended with {how}"
    return None if all(map(_runs, _agents)) else "an agent of its raylet ended"


def check() -> None:
    if cause := loss():
        raise ClusterLostError(
            f"The embedded Ray cluster has stopped: {cause}. Look for a lack of memory, or for "
            "something that ends Ray's processes, such as `ray stop`. With RAY_TMPDIR set, Ray's "
            "logs are kept."
        ) from None


def is_up() -> bool:
    return ray.is_initialized() and not loss()


def _runs(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
