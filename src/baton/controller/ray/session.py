"""Join a Ray cluster, or start one that stays on this machine."""

import atexit
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants, services
from ray.exceptions import AuthenticationError

from baton.controller.ray import vitals
from baton.errors import ClusterError

_EMBEDDED = "baton/embedded"
_CONNECT_TIMEOUT_S = 10
_NAMESPACE = "baton"  # a fixed one lets a later driver find detached workers by name
_MAX_TEMP_PATH = 20  # Ray's sockets lie 85 characters below it, and Unix allows them 107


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
        yield


def ensure_connected() -> None:
    """Connect until the process exits. Any Ray call would otherwise start a cluster its own way."""
    vitals.check()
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
    command = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), str(home)]
    janitor = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)
    )
    # An empty line tells it to finish, as a forked child may be holding the pipe open.
    stack.callback(print, file=janitor.stdin, flush=True)
    loopback = socket.if_nameindex()[0][1]
    for_workers = {
        "HOME": str(Path.home()),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    for_nodes = silent_environment(home) | {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # listen on loopback only
        "RAY_enable_worker_prestart": "0",  # workers with their own environment cannot use them
        "RAY_worker_niceness": "0",  # or any other process would take their cores
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # keeps the machine's other users out
    }
    folder = _ray_folder(home)
    # Ray has read the variable for this process on import.
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    printing = partial(_unless_lost, ray._private.worker.print_to_stdstream)
    stack.enter_context(patch.object(ray._private.worker, "print_to_stdstream", printing))
    stack.callback(vitals.forget)
    stack.callback(ray.shutdown, wait_for_processes=True)
    # A signal to the driver's process group must leave it time to save. They still die with it.
    apart = partial(services.ConsolePopen, start_new_session=True)
    with patch.dict(os.environ, for_nodes), patch.object(services, "ConsolePopen", apart):
        _reload_token()
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.WARNING,
            labels={_EMBEDDED: "true"},
            runtime_env={"env_vars": for_workers},
            **{"namespace": _NAMESPACE, "_temp_dir": str(folder), **options},
        )
    node = ray._private.worker._global_node
    for processes in node.all_processes.values():
        for each in processes:
            print(each.process.pid, file=janitor.stdin, flush=True)
    stack.enter_context(vitals.watching(node))


def _ray_folder(home: Path) -> Path:
    """For Ray's sockets, logs and spilled objects. They go with `home`, unless RAY_TMPDIR is set.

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
    """A dying cluster sends the driver pages of its logs. Its node's end may be the first sign."""
    is_end = data.get("pid") == "raylet" and "has been marked dead" in "".join(data["lines"])
    if not (is_end or vitals.loss()):
        show(data, *args, **kwargs)


def _reload_token() -> None:
    """Drop the token of an earlier cluster, but only where there is another to load.

    That cluster's gRPC threads may still be draining, and abort the process if they find none.
    """
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if os.environ.get("RAY_AUTH_TOKEN") or path.is_file():
        loader = ray._raylet.AuthenticationTokenLoader.instance()
        loader.reset_cache()
        loader.has_token(ignore_auth_mode=True)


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
        _reload_token()
        ray.init(address=address, logging_level=logging.WARNING, namespace=_NAMESPACE)
    except AuthenticationError as error:
        raise ClusterError(
            f"The Ray cluster at {address} wants a token, and this process has none or another. "
            "Set RAY_AUTH_TOKEN to the cluster's, or RAY_AUTH_MODE=disabled if it uses none."
        ) from error
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).strip().rstrip(".")
        raise ClusterError(f"Cannot join the Ray cluster at {address}: {cause}. {fix}") from error
