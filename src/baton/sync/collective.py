"""A broadcast on a process group of its own: NCCL, HCCL or gloo, by the buffers' device."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from baton.controller.distributed import is_loopback, open_store
from baton.device.groups import accelerator_group
from baton.sync.addresses import own_address
from baton.sync.engine import CheckpointEngine

# Joining cannot be interrupted, and every member has answered just before.
_JOIN_TIMEOUT = timedelta(seconds=120)
_DATA, _NEVER_SENT = 1, 2  # tags


class CollectiveEngine(CheckpointEngine):
    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._store: Any = None
        self._group: Any = None

    def prepare(self, buffers: Sequence[Tensor]) -> str | int | None:
        """Rank 0 opens the meeting point, and returns its path or its port."""
        self._device = buffers[0].device
        if self.rank != 0:
            return None
        if is_loopback(self.address):  # a TCPStore would ask the name server about each peer
            # In no folder of its own: a member whose store ends as the folder goes would retry
            # to open the file, with the GIL held, and abort at the time-out.
            descriptor, path = tempfile.mkstemp(prefix="baton-sync-")
            os.close(descriptor)
            self._cleanup.callback(Path(path).unlink, missing_ok=True)
            return path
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
        options.rootRank = 0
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
        for peer in set(range(self.world_size)) - {self.rank}:
            with suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(
                    timedelta(milliseconds=1)
                )

    def close(self) -> None:
        if self._group is not None and self._device.type != "cpu":
            self._group.abort()  # a shutdown would wait for members that may be gone
        self._group = self._store = None
        self._cleanup.close()

    def _relay(self, parts: Sequence[Tensor]) -> None:
        """Broadcast several tensors down a binary tree, without gloo's round trip for each."""
        group, timeout = self._group, timedelta(seconds=self.timeout_s)
        children = range(self.world_size)[2 * self.rank + 1 : 2 * self.rank + 3]
        arrivals = [group.recv([part], (self.rank - 1) // 2, _DATA) for part in parts if self.rank]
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
