"""Where the members of a transport listen."""

import socket
from collections.abc import Sequence

from baton.controller import WorkerGroup

_LOOPBACK = "127.0.0.1"


def sender_address(trainer: WorkerGroup, replicas: Sequence[WorkerGroup]) -> str:
    """The Ray address of the trainer's rank 0, or for a local trainer this machine's."""
    if address := getattr(trainer, "master_address", None):
        return address
    addresses = (getattr(replica, "master_address", None) for replica in replicas)
    return own_address(next(filter(None, addresses), _LOOPBACK))


def own_address(peer: str) -> str:
    """The address from which this machine reaches `peer`. No packet is sent."""
    family = socket.AF_INET6 if ":" in peer else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return probe.getsockname()[0]
