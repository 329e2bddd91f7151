"""Prepare a worker's process, before its class is imported. All of it runs in that process."""

import os
import secrets
import socket
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import psutil
import ray
from ray._private.accelerators import get_accelerator_manager_for_resource

from baton import device
from baton.controller import distributed
from baton.device.kinds import ACCELERATORS
from baton.errors import ClusterError

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_held: list[socket.socket] = []


@dataclass(frozen=True, slots=True, kw_only=True)
class Identity:
    node: str
    address: str
    pid: int
    started_at: float  # tells the process from a later one with its pid
    variables: Mapping[str, str | None]


def identity() -> Identity:
    names = ("MASTER_ADDR", "MASTER_PORT", distributed.VARIABLE)
    return Identity(
        node=ray.get_runtime_context().get_node_id(),
        address=ray.util.get_node_ip_address(),
        pid=os.getpid(),
        started_at=psutil.Process().create_time(),
        variables={name: os.environ.get(name) for name in names},
    )


def hold_port(candidates: Iterable[int]) -> int:
    """A free port for `env://`, kept from others until the worker's own store listens on it."""
    address = ray.util.get_node_ip_address()
    for port in candidates:
        holder = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        try:
            holder.bind((address, port))
        except OSError:
            holder.close()
            continue
        # Only now, so that torch may bind it too, but no other group's `bind` above.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        _held.append(holder)
        return holder.getsockname()[1]
    raise ClusterError(f"No port of {candidates} is free on {address}. Widen master_port_range.")


def prepare(variables: Mapping[str, str], paths: Sequence[str], interface: str | None) -> None:
    """`paths` and `interface` are the driver's, and count where this node has them."""
    os.environ.update({**_device_variables(), **variables})
    if index := int(os.environ["LOCAL_RANK"]):  # the first is current already, without torch
        device.set_device_id(index)
    sys.path.extend(path for path in paths if path not in sys.path)
    # Left alone, gloo listens where the host name leads, which is often loopback.
    if interface not in psutil.net_if_addrs():
        interface = interface_of(ray.util.get_node_ip_address())
    if interface is not None:
        os.environ.setdefault(GLOO_INTERFACE, interface)


def open_meeting(timeout_s: float) -> str:
    """On rank 0: open the meeting point of `init_process_group`, and return its URL."""
    address = ray.util.get_node_ip_address()
    init_method = os.environ.get(distributed.VARIABLE) or "env://"
    if init_method == "env://" and distributed.is_loopback(address):
        # A TCPStore asks the name server about each peer, and this cluster contacts nobody.
        folder = ray._private.worker.global_worker.node.get_session_dir_path()
        init_method = f"file://{folder}/rendezvous.{secrets.token_hex(8)}"
    return distributed.open_meeting(init_method, address, timeout_s)


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return socket.if_nameindex()[0][1] if distributed.is_loopback(address) else None


def _device_variables() -> dict[str, str]:
    assigned = ray.get_runtime_context().get_accelerator_ids()
    variables = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    shows_all = any(
        name.startswith("RAY_EXPERIMENTAL_NOSET_") and value.lower() in ("1", "true")
        for name, value in os.environ.items()
    )
    for kind in ACCELERATORS:
        if (ids := assigned.get(kind.resource)) and shows_all:
            manager = get_accelerator_manager_for_resource(kind.resource)  # ROCm has its own names
            visible = manager.get_current_process_visible_accelerator_ids() or []
            variables["LOCAL_RANK"] = str(visible.index(ids[0]) if ids[0] in visible else ids[0])
        elif not ids and not shows_all and ray.cluster_resources().get(kind.resource):
            variables[kind.visible_devices] = ""  # they are other pools' to use
    return variables
