"""Start `torch.distributed` in a worker. Rank 0 opens a meeting point, and all then join it."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from baton import device
from baton.errors import ClusterError
from baton.support.retry import wait_until

VARIABLE = "DIST_INIT_METHOD"
_REACH_TIMEOUT_S = 5.0
_server: Any = None  # rank 0's TCPStore, from `open_meeting` on


def for_group(init_method: str, group_id: str) -> str:
    """`init_method`, with a file name that no other group or earlier run has used."""
    parts = urlsplit(init_method)
    if parts.scheme != "file":
        return init_method
    if parts.netloc or not parts.path.startswith("/"):
        raise ClusterError(
            f"{VARIABLE} is {init_method}, which names no absolute path. Write it with three "
            "slashes, as in file:///shared/rendezvous."
        )
    return f"file://{parts.path}.{group_id}"


def remove_file(init_method: str) -> None:
    if init_method.startswith("file:"):
        with suppress(OSError):  # its name is never used again
            Path(urlsplit(init_method).path).unlink()


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address in ("::1", "localhost")


def open_store(host: str, port: int, timeout: timedelta) -> Any:
    """The server of a `TCPStore`. Given only a port, torch would listen on every interface."""
    import torch.distributed as dist

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=4096)
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def open_meeting(init_method: str, node_address: str, timeout_s: float) -> str:
    """On rank 0: create the file or the server, and return the URL that leads there."""
    global _server
    import torch.distributed as dist

    if dist.is_initialized():
        raise ClusterError(
            "torch.distributed is running in these workers already. Start it once: in the "
            "workers, or with group.init_process_group(). Colocated roles share it."
        )
    try:
        parts = urlsplit(init_method)
        if parts.scheme == "file":
            Path(parts.path).parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(parts.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
            return init_method
        host, port = (node_address, 0) if parts.scheme == "env" else (parts.hostname, parts.port)
        if parts.scheme not in ("env", "tcp") or host is None or port is None:
            raise ValueError("it is none of env://, tcp://HOST:PORT and file:///PATH")
        _server = open_store(host, port, timedelta(seconds=timeout_s))
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"Rank 0 on {node_address} cannot open {VARIABLE}={init_method}: {error}. Change the "
            "variable, or unset it to have a free port chosen."
        ) from error
    port = _server.port
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def join(url: str, rank: int, world_size: int, timeout_s: float) -> None:
    import torch.distributed as dist

    parts, timeout = urlsplit(url), timedelta(seconds=timeout_s)
    store: dist.Store
    if parts.scheme == "file":
        _await_file(Path(parts.path))
        store = dist.FileStore(parts.path, world_size)
    elif rank == 0:
        store = _server
    else:
        assert parts.hostname and parts.port
        _reach(parts.hostname, parts.port)
        store = dist.TCPStore(parts.hostname, parts.port, timeout=timeout)
    store.set_timeout(timeout)
    device.set_device_id(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(
        _backend(), store=store, rank=rank, world_size=world_size, timeout=timeout
    )


@contextmanager
def alone() -> Iterator[None]:
    """A process group of one rank, unless the process has one."""
    import torch.distributed as dist

    if dist.is_initialized():
        yield
        return
    dist.init_process_group(_backend(), store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _backend() -> str:
    name, backend = device.get_device_name(), device.get_nccl_backend()
    return backend if name == "cpu" else f"cpu:gloo,{name}:{backend}"


def _await_file(path: Path) -> None:
    """Check that the file is here. torch would create one, and wait for ranks that never come."""
    try:  # listing the folder also refreshes what a network file system has cached
        wait_until(lambda: path in path.parent.glob("*"), _REACH_TIMEOUT_S, str(path))
    except TimeoutError:
        raise ClusterError(
            f"This node cannot see {path}, which rank 0 created for {VARIABLE}. Name a file "
            "on a file system that all nodes share, or unset the variable."
        ) from None


def _reach(host: str, port: int) -> None:
    """Check that rank 0 can be reached. torch would try again until the time-out of collectives."""
    try:
        socket.create_connection((host, port), _REACH_TIMEOUT_S).close()
    except OSError as error:
        raise ClusterError(
            f"This node cannot reach rank 0 at {host}:{port}: {error}. Let the nodes connect to "
            f"each other on any port, and if {VARIABLE} is set, give it an address of rank 0's "
            "node that all can reach."
        ) from error
