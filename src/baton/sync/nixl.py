"""Point to point with NIXL: the members form a binary tree, and each reads from its parent."""

import os
import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from baton.controller.distributed import is_loopback
from baton.sync.engine import CheckpointEngine

_SHORTEST_NAP_S = 2e-5
_LONGEST_NAP_S = 2e-3


class _Peer(NamedTuple):
    name: str
    metadata: bytes
    memory: str  # NIXL's name for the kind
    device: int


class NixlEngine(CheckpointEngine):
    def __init__(self) -> None:
        self._agent: Any = None
        self._buffers: Sequence[Tensor] = ()  # registered, so they must outlive the agent
        self._registered: Any = None
        self._interrupted = False
        self._offers: list[int] = []  # addresses of the parent's buckets
        self._reads: Counter[str] = Counter()  # by child
        self._sent = 0

    def prepare(self, buffers: Sequence[Tensor]) -> _Peer:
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
        return _Peer(name, self._agent.get_agent_metadata(), memory, device.index or 0)

    def connect(self, members: Sequence[_Peer]) -> None:
        self._parent = members[(self.rank - 1) // 2]
        self._children = members[2 * self.rank + 1 : 2 * self.rank + 3]
        for peer in [*self._children, *([self._parent] if self.rank else [])]:
            self._agent.add_remote_agent(peer.metadata)

    def send(self, bucket: Tensor) -> None:
        self._sent += 1
        for child in self._children:
            self._agent.send_notif(child.name, b"%d" % bucket.data_ptr())
        self._poll(lambda: all(self._reads[child.name] == self._sent for child in self._children))

    def receive(self, bucket: Tensor) -> None:
        agent, parent = self._agent, self._parent
        self._poll(lambda: bool(self._offers))
        place = (self._offers.pop(), bucket.numel(), parent.device)
        there = agent.get_xfer_descs([place], parent.memory)
        handle = agent.initialize_xfer("READ", agent.get_xfer_descs(bucket), there, parent.name)
        try:
            agent.transfer(handle)
            self._poll(lambda: agent.check_xfer_state(handle) != "PROC")
            if agent.check_xfer_state(handle) != "DONE":
                raise ConnectionError(f"NIXL could not read from member {(self.rank - 1) // 2}.")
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
                self._offers += [int(message) for message in messages if message != b"read"]
            if is_done():
                return
            waited_s = time.monotonic() - started
            if self._interrupted or waited_s > self.timeout_s:
                raise TimeoutError(f"NIXL gave up after {waited_s:.0f} s.")
            time.sleep(min(max(waited_s / 100, _SHORTEST_NAP_S), _LONGEST_NAP_S))
