"""The connection to a Ray cluster: join one or embed one, see what it has, and notice its loss.

Ray takes half a minute to miss its raylet. Without its GCS, calls block, and after a minute Ray
ends the driver's process. So an embedded cluster's processes are watched, and nothing may ask a
lost cluster for anything.
"""

import asyncio
import atexit
import logging
import os
import re
import secrets
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray.exceptions import AuthenticationError

from baton.controller.ray import private
from baton.controller.resources import ClusterLostError, Node
from baton.device import ACCELERATORS, environment
from baton.errors import ClusterError
from baton.support.reaper import Reaper

AUTOSCALE_VARIABLE = "BATON_AUTOSCALE_TIMEOUT_S"
_AUTOSCALE_TIMEOUT_S = 900.0
_BOOKKEEPING = re.compile(r"^node:|_group_")  # Ray's own, for nodes and placement groups
# The raylet follows these, but ends its workers first. Each takes a title once it has started.
_AGENT = re.compile(r"^ray::\w+Agent|/(dashboard/agent|runtime_env/agent/main)\.py$")
_EMBEDDED = "baton/embedded"
_CONNECT_TIMEOUT_S = 10
_NAMESPACE = "baton"  # a fixed one lets a later driver find detached workers by name
_MAX_TEMP_PATH = 20  # Ray's sockets lie 85 characters below it, and Unix allows them 107

# What the embedded cluster cannot do without.
_processes: dict[str, subprocess.Popen[bytes]] = {}
_agents: list[psutil.Process] = []


@contextmanager
def connect(address: str | None = None, **embedded_options: Any) -> Iterator[None]:
    """Use the cluster at `address` or `RAY_ADDRESS`, or else start an embedded one.

    `embedded_options`, such as `num_gpus`, go to `ray.init` for an embedded cluster. A process
    that is connected already stays so, and its connection outlives this context.
    """
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        handler = signal.getsignal(signal.SIGTERM)  # Ray replaces it for good
        if handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, handler)
        address = address or os.environ.get("RAY_ADDRESS")
        if address and address != "local":
            stack.callback(ray.shutdown)
            _join(address)
        else:
            _embed(stack, embedded_options)
        try:
            yield
        except (Exception, asyncio.CancelledError):
            check_alive()  # whatever error comes of a loss, the one that leaves names the loss
            raise


def ensure_connected() -> None:
    """Connect until the process exits. Any Ray call would otherwise start a cluster its own way."""
    check_alive()
    if not ray.is_initialized():
        stack = ExitStack()
        stack.enter_context(connect())
        atexit.register(stack.close)


def is_embedded() -> bool:
    return any(_EMBEDDED in node["Labels"] for node in ray.nodes())


def silent_environment(home: Path) -> dict[str, str]:
    """The variables under which a Ray node contacts nobody. `home` is a folder of its own."""
    # Without this file a head node asks cloud metadata servers where it runs, even with usage
    # statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # `ray start` would report that reports are off
    }


def _embed(stack: ExitStack, options: Mapping[str, Any]) -> None:
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _MAX_TEMP_PATH else "/tmp"
    home = Path(tempfile.mkdtemp(prefix="baton-", dir=parent))
    reaper = Reaper(home)  # Ray's agents would outlive a killed driver by a minute or more
    stack.callback(reaper.close)
    loopback = socket.if_nameindex()[0][1]
    for_workers = {
        "HOME": str(Path.home()),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    for_nodes = silent_environment(home) | {
        private.MULTI_NODE_VARIABLE: "0",  # listen on loopback only
        "RAY_enable_worker_prestart": "0",  # workers with their own environment cannot use them
        "RAY_worker_niceness": "0",  # or any other process would take their cores
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # keeps the machine's other users out
    }
    folder = _ray_folder(home)
    stack.enter_context(private.embedding(_unless_lost))
    stack.callback(_processes.clear)
    stack.callback(_agents.clear)
    stack.callback(ray.shutdown, wait_for_processes=True)
    with environment(for_nodes):
        private.init_in_own_sessions(
            address="local",
            include_dashboard=False,
            logging_level=logging.WARNING,
            labels={_EMBEDDED: "true"},
            runtime_env={"env_vars": for_workers},
            **{"namespace": _NAMESPACE, "_temp_dir": str(folder), **options},
        )
    started = private.node_processes()
    for process in started.values():
        reaper.watch(process.pid)
    _processes.update(GCS=started[private.GCS], raylet=started[private.RAYLET])
    with suppress(psutil.Error):
        children = psutil.Process(_processes["raylet"].pid).children()
        _agents.extend(each for each in children if any(map(_AGENT.search, each.cmdline()[:3])))


def _ray_folder(home: Path) -> Path:
    """The folder of Ray's sockets, logs and spilled objects. RAY_TMPDIR makes it outlast `home`.

    Ray opens its folder to all users, so a private one must lie around it.
    """
    folder = home / "ray"
    if place := os.environ.get("RAY_TMPDIR"):
        try:
            Path(place).mkdir(parents=True, exist_ok=True)
            kept = Path(tempfile.mkdtemp(prefix="baton-", dir=place), "ray").absolute()
        except OSError as error:
            raise ClusterError(
                f"RAY_TMPDIR is {place}, where no folder can be made ({error}). Change or unset it."
            ) from None
        kept.mkdir()
        folder.symlink_to(kept)  # which keeps the sockets' paths short
    return folder


def _unless_lost(
    show: Callable[..., None], data: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """Print logs, but not the pages that a dying cluster sends. Its node's end may come first."""
    is_end = data.get("pid") == "raylet" and "has been marked dead" in "".join(data["lines"])
    if not (is_end or loss()):
        show(data, *args, **kwargs)


def _join(address: str) -> None:
    fix = (
        "Give the head node's HOST:PORT, as `ray start --head` prints it, or no address for a "
        "cluster on this machine alone."
    )
    try:
        if address != "auto":
            parts = urlsplit(f"//{address}")
            if "://" in address or not parts.port:
                raise ValueError("It is not of the form HOST:PORT")
            # Ray itself would try for many minutes.
            socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S).close()
        private.reload_token()
        ray.init(address=address, logging_level=logging.WARNING, namespace=_NAMESPACE)
    except AuthenticationError as error:
        raise ClusterError(
            f"The Ray cluster at {address} wants a token, and this process has none or another. "
            "Set RAY_AUTH_TOKEN to the cluster's, or RAY_AUTH_MODE=disabled if it uses none."
        ) from error
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).strip().rstrip(".")
        raise ClusterError(f"Cannot join the Ray cluster at {address}: {cause}. {fix}") from error


def nodes() -> list[Node]:
    """The living nodes, in the order of their addresses."""
    check_alive()
    free = private.free_resources_by_node()
    found = []
    for node in ray.nodes():
        if node["Alive"]:
            total = {k: v for k, v in node["Resources"].items() if not _BOOKKEEPING.search(k)}
            left = {name: free.get(node["NodeID"], {}).get(name, 0.0) for name in total}
            found.append(
                Node(id=node["NodeID"], address=node["NodeManagerAddress"], total=total, free=left)
            )
    if not found:
        raise ClusterLostError("The Ray cluster has no living node. Start Ray on its nodes again.")
    return sorted(found, key=lambda node: (node.address, node.id))


def accelerators() -> list[str]:
    """Ray's names for the cluster's accelerators. The driver's own machine may have none."""
    resources = ray.cluster_resources()
    return [kind.resource for kind in ACCELERATORS if resources.get(kind.resource)]


def accelerator() -> str | None:
    return next(iter(accelerators()), None)


def autoscale_timeout_s() -> float:
    """How long to wait for new nodes: 0 on a cluster that will get none."""
    text = os.environ.get(AUTOSCALE_VARIABLE)
    if not text:
        return _AUTOSCALE_TIMEOUT_S if private.has_autoscaler() else 0.0
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise ClusterError(f"{AUTOSCALE_VARIABLE} is {text!r}. Give a number of seconds.")
    return float(text)


def loss() -> str | None:
    """Why the embedded cluster has stopped, if it has."""
    for name, process in list(_processes.items()):
        if (status := process.poll()) is not None:
            how = f"status {status}" if status >= 0 else signal.Signals(-status).name
            return f"its {name} ended with {how}"
    return None if all(map(is_running, _agents)) else "an agent of its raylet ended"


def check_alive() -> None:
    if cause := loss():
        raise ClusterLostError(
            f"The embedded Ray cluster has stopped: {cause}. Look for a lack of memory, or for "
            "something that ends Ray's processes, such as `ray stop`. With RAY_TMPDIR set, Ray's "
            "logs are kept."
        ) from None


def is_up() -> bool:
    return ray.is_initialized() and not loss()


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
