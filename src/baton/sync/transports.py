"""Transports, which carry a bucket of bytes from a sender to all the receivers."""

import os
import secrets
import socket
import tempfile
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from baton.controller.distributed import is_loopback, open_store
from baton.device.hardware import accelerator_group

# Joining cannot be interrupted, and every member has answered just before.
_JOIN_TIMEOUT = timedelta(seconds=120)
_DATA, _NEVER_SENT = 1, 2  # gloo's tags
_SHORTEST_NAP_S, _LONGEST_NAP_S = 2e-5, 2e-3  # between two polls of NIXL


@dataclass(frozen=True, slots=True, kw_only=True)
class TransportSettings:
    """What each member needs to build its end of a transport."""

    engine: str
    options: Mapping[str, Any]
    device: str  # the kind that holds the buffers
    bucket_bytes: int
    timeout_s: float


class CheckpointEngine(ABC):
    """One member of a transport, built as `cls(**engine_kwargs)`. Rank 0 sends.

    Methods may block: all but `interrupt` run one after another on a thread of their own.
    Packing, checksums and versions are not the engine's concern.
    """

    # These are set before `prepare`.
    rank: int
    world_size: int
    address: str  # where rank 0 may listen; loopback if all members are on one machine
    timeout_s: float  # after which nobody waits for a call any more

    def prepare(self, buffers: Sequence[Tensor]) -> Any:
        """Return what the other members need to reach this one. Each bucket begins a buffer."""
        return None

    def connect(self, members: Sequence[Any]) -> None:  # noqa: B027
        """Join the others. `members` has what each one's `prepare` returned, by rank."""

    @abstractmethod
    def send(self, bucket: Tensor) -> None:
        """Send these bytes to every other member. Return once they may be overwritten."""

    @abstractmethod
    def receive(self, bucket: Tensor) -> None:
        """Fill `bucket`, which has the size of the next one sent."""

    def interrupt(self) -> None:  # noqa: B027
        """From another thread, make a blocked call raise. Otherwise its thread is left behind."""

    def close(self) -> None:  # noqa: B027
        """Free what the engine holds. It is not used again."""


class SharedEngine(CheckpointEngine):
    """A built-in transport, whose first members are all senders, and take the buckets in turn."""

    senders = 1  # set before `prepare`
    sender = 0  # set before each bucket

    def _tree(self, sender: int) -> tuple[int | None, range]:
        """This member's parent and children, where `sender` has the receivers below it."""
        receivers = range(self.senders, self.world_size)
        if self.rank not in receivers:
            return None, receivers[:2]
        place = receivers.index(self.rank)
        parent = receivers[place // 2 - 1] if place > 1 else sender
        return parent, receivers[2 * place + 2 : 2 * place + 4]


class CollectiveEngine(SharedEngine):
    """A broadcast on a process group of its own: NCCL, HCCL or gloo, by the buffers' device.

    Each broadcast needs all members, so the other senders receive it too.
    """

    _file: str | None = None  # where the members meet, if they are on one machine
    _store: Any = None
    _group: Any = None

    def prepare(self, buffers: Sequence[Tensor]) -> str | int | None:
        """Rank 0 opens the meeting point, and returns its path or its port."""
        self._device = buffers[0].device
        if self.rank != 0:
            return None
        if is_loopback(self.address):  # a TCPStore would ask the name server about each peer
            # In no folder of its own: a member whose store ends as the folder goes would retry
            # to open the file, with the GIL held, and abort at the time-out.
            descriptor, self._file = tempfile.mkstemp(prefix="baton-sync-")
            os.close(descriptor)
            return self._file
        self._store = open_store(self.address, 0, _JOIN_TIMEOUT)
        return self._store.port

    def connect(self, members: Sequence[Any]) -> None:
        if isinstance(place := members[0], str):
            self._store = dist.FileStore(place, -1)
            self._store.set_timeout(_JOIN_TIMEOUT)
        elif self.rank != 0:
            self._store = dist.TCPStore(self.address, place, timeout=_JOIN_TIMEOUT)
        if self._device.type == "cpu":
            self._group = self._gloo_group()
        else:
            timeout = timedelta(seconds=self.timeout_s)
            self._group = accelerator_group(self._store, self.rank, self.world_size, timeout)

    def send(self, bucket: Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = self.sender
        options.timeout = timedelta(seconds=self.timeout_s)
        self._group.broadcast([bucket], options).wait()

    receive = send

    def interrupt(self) -> None:
        if (group := self._group) is None:
            return
        if self._device.type != "cpu":
            group.abort()
            return
        # gloo has no abort, but a wait that times out closes all of the group's connections.
        nothing = [torch.empty(1, device="cpu")]
        for peer in set(range(self.world_size)) - {self.rank}:
            with suppress(RuntimeError):
                group.recv(nothing, peer, _NEVER_SENT).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        if self._group is not None and self._device.type != "cpu":
            self._group.abort()  # a shutdown would wait for members that may be gone
        self._group = self._store = None
        if self._file:
            Path(self._file).unlink(missing_ok=True)

    def _relay(self, parts: Sequence[Tensor]) -> None:
        """Pass tensors down the tree, without the other senders or gloo's round trip for each."""
        group, timeout = self._group, timedelta(seconds=self.timeout_s)
        parent, children = self._tree(self.sender)
        arrivals = [group.recv([part], parent, _DATA) for part in parts if parent is not None]
        departures = []
        for index, part in enumerate(parts):
            if arrivals:
                arrivals[index].wait(timeout)
            departures += [group.send([part], child, _DATA) for child in children]
        for departure in departures:
            departure.wait(timeout)

    def _gloo_group(self) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        options = gloo._Options()
        options._timeout = _JOIN_TIMEOUT
        options._threads = 1
        if is_loopback(self.address) or not interface:
            options._devices = [gloo.create_device(hostname=own_address(self.address))]
        else:
            options._devices = [gloo.create_device(interface=interface)]
        return gloo(self._store, self.rank, self.world_size, options)


class _NixlPeer(NamedTuple):
    name: str
    metadata: bytes
    memory: str  # NIXL's name for the kind
    device: int


class NixlEngine(SharedEngine):
    """Point to point with NIXL: the members form a binary tree, and each reads from its parent."""

    def __init__(self) -> None:
        self._agent: Any = None
        self._buffers: Sequence[Tensor] = ()  # registered, so they must outlive the agent
        self._registered: Any = None
        self._interrupted = False
        self._offers: dict[str, list[int]] = defaultdict(list)  # buckets' addresses, by parent
        self._reads: Counter[str] = Counter()  # by child
        self._sent = 0

    def prepare(self, buffers: Sequence[Tensor]) -> _NixlPeer:
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        os.environ.setdefault("UCX_TLS", "^sysv")  # its shared memory is open to the user's group
        if is_loopback(self.address):  # UCX would listen on every interface
            os.environ.setdefault("UCX_NET_DEVICES", socket.if_nameindex()[0][1])
        from nixl import nixl_agent, nixl_agent_config

        # Its progress thread would spin between hand-overs. The driver passes metadata around.
        config = nixl_agent_config(enable_prog_thread=False, enable_listen_thread=False)
        name, device = f"baton-{secrets.token_hex(8)}", buffers[0].device
        self._agent, self._buffers = nixl_agent(name, config), buffers
        self._registered = self._agent.register_memory(list(buffers))
        memory = "DRAM" if device.type == "cpu" else "VRAM"
        return _NixlPeer(name, self._agent.get_agent_metadata(), memory, device.index or 0)

    def connect(self, members: Sequence[_NixlPeer]) -> None:
        self._members = members
        self._children = [members[rank] for rank in self._tree(0)[1]]
        parents = {self._tree(sender)[0] for sender in range(self.senders)}
        for peer in [*self._children, *(members[rank] for rank in parents if rank is not None)]:
            self._agent.add_remote_agent(peer.metadata)

    def send(self, bucket: Tensor) -> None:
        self._sent += 1
        for child in self._children:
            self._agent.send_notif(child.name, b"%d" % bucket.data_ptr())
        self._poll(lambda: all(self._reads[child.name] == self._sent for child in self._children))

    def receive(self, bucket: Tensor) -> None:
        rank, _ = self._tree(self.sender)
        assert rank is not None
        agent, parent = self._agent, self._members[rank]
        self._poll(lambda: bool(self._offers[parent.name]))
        place = (self._offers[parent.name].pop(), bucket.numel(), parent.device)
        there = agent.get_xfer_descs([place], parent.memory)
        handle = agent.initialize_xfer("READ", agent.get_xfer_descs(bucket), there, parent.name)
        try:
            agent.transfer(handle)
            self._poll(lambda: agent.check_xfer_state(handle) != "PROC")
            if agent.check_xfer_state(handle) != "DONE":
                raise ConnectionError(f"NIXL could not read from member {rank}.")
        finally:
            handle.release()
        agent.send_notif(parent.name, b"read")
        self.send(bucket)

    def interrupt(self) -> None:
        self._interrupted = True

    def close(self) -> None:
        if self._registered is not None:
            self._agent.deregister_memory(self._registered)
        self._agent = self._registered = None
        self._buffers = ()

    def _poll(self, is_done: Callable[[], bool]) -> None:
        """Asking for notifications also moves data, where there is no RDMA to do that."""
        started = time.monotonic()
        while True:
            for name, messages in self._agent.get_new_notifs().items():
                self._reads[name] += messages.count(b"read")
                self._offers[name] += [int(each) for each in messages if each != b"read"]
            if is_done():
                return
            waited_s = time.monotonic() - started
            if self._interrupted or waited_s > self.timeout_s:
                raise TimeoutError(f"NIXL gave up after {waited_s:.0f} s.")
            time.sleep(min(max(waited_s / 100, _SHORTEST_NAP_S), _LONGEST_NAP_S))


def own_address(peer: str) -> str:
    """The address from which this machine reaches `peer`. No packet is sent."""
    family = socket.AF_INET6 if ":" in peer else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return probe.getsockname()[0]
