"""Join a Ray cluster, or start one that stays on this machine."""

import logging
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader

from baton.errors import ClusterError

_EMBEDDED = "baton/embedded"
_CONNECT_TIMEOUT_S = 10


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
        address = address or os.environ.get("RAY_ADDRESS")
        if address and address != "local":
            stack.callback(ray.shutdown)
            _join(address)
        else:
            _embed(stack, embedded_options)
        yield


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
    home = Path(tempfile.mkdtemp(prefix="baton-ray-"))
    stack.callback(shutil.rmtree, home, ignore_errors=True)
    loopback = socket.if_nameindex()[0][1]
    for_workers = {
        "HOME": str(Path.home()),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    for_nodes = silent_environment(home) | {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # listen on loopback only
        "RAY_enable_worker_prestart": "0",  # workers with their own environment cannot use them
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # keeps the machine's other users out
    }
    forget_token = AuthenticationTokenLoader.instance().reset_cache
    forget_token()
    stack.callback(forget_token)
    # Ray has read the variable for this process on import.
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    stack.callback(ray.shutdown)
    with patch.dict(os.environ, for_nodes):
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.WARNING,
            labels={_EMBEDDED: "true"},
            runtime_env={"env_vars": for_workers},
            **options,
        )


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
        ray.init(address=address, logging_level=logging.WARNING)
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).strip().rstrip(".")
        raise ClusterError(f"Cannot join the Ray cluster at {address}: {cause}. {fix}") from error
