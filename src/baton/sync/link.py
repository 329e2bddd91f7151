"""One member's end of a transport."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from baton.device.hardware import get_device
from baton.support.aio import SerialThread, is_done_within
from baton.support.retry import report_progress
from baton.sync.config import load_engine
from baton.sync.plan import Bucket, Piece
from baton.sync.transports import (
    CheckpointEngine,
    CollectiveEngine,
    SharedEngine,
    TransportSettings,
)

log = logging.getLogger(__name__)
_BEAT_S = 0.2
_CLOSE_TIMEOUT_S = 0.5
Pending = Future[Any]


class TransportError(Exception):
    """The transport failed or was closed, most likely because of another member."""


def new_buffer(transport: TransportSettings) -> Tensor:
    """Room for one bucket: [bucket_bytes] in uint8."""
    device = torch.device("cpu") if transport.device == "cpu" else get_device()
    with torch.inference_mode(False):  # other threads write to it
        return torch.empty(transport.bucket_bytes, dtype=torch.uint8, device=device)


class TransportEnd:
    """Two buffers, an engine, and the thread that the engine may block."""

    def __init__(
        self, transport: TransportSettings, rank: int, world_size: int, address: str, senders: int
    ) -> None:
        self.buffers = [new_buffer(transport) for _ in range(2)]
        self._device = self.buffers[0].device
        self._timeout_s = transport.timeout_s
        self._engine: CheckpointEngine = load_engine(transport.engine)(**transport.options)
        vars(self._engine).update(
            rank=rank, world_size=world_size, address=address, timeout_s=transport.timeout_s
        )
        if isinstance(self._engine, SharedEngine):
            self._engine.senders = senders
        # On a CPU the copy into a bucket would cost half as much as the transfer itself.
        self._relay = getattr(self._engine, "_relay", None) if transport.device == "cpu" else None
        is_broadcast = isinstance(self._engine, CollectiveEngine) and not self._relay
        self.needs_all_senders = is_broadcast and senders > 1  # for each one's bucket
        self._is_connected = False
        self._failure: TransportError | None = None
        self._thread = SerialThread("baton-sync")
        self._latest: Pending = self._start(self._use_device, self._device)

    async def prepare(self) -> Any:
        return await self.wait(self._start(self._engine.prepare, tuple(self.buffers)))

    async def connect(self, members: Sequence[Any]) -> None:
        if not self._is_connected:
            await self.wait(self._start(self._engine.connect, members))
            self._is_connected = True

    def moves_in_place(self, piece: Piece) -> bool:
        """Whether it can travel from or to anywhere in host memory, and not only a buffer."""
        return bool(self._relay) and piece.is_large

    def move(
        self, sender: int, bucket: Bucket, buffer: Tensor, placed: Mapping[Piece, Tensor]
    ) -> Pending:
        """Start to send or to receive. The pieces that are not `placed` are in `buffer`."""
        engine, data = self._engine, buffer[: max(bucket[-1].end, 1)]  # some refuse an empty one

        def carry(parts: list[Tensor]) -> None:
            if isinstance(engine, SharedEngine):
                engine.sender = sender
            if self._relay:
                self._relay(parts)
            elif engine.rank == sender:
                engine.send(data)
            else:
                engine.receive(data)

        return self._start(carry, _messages(bucket, buffer, placed) if self._relay else [])

    async def wait(self, pending: Pending) -> Any:
        """The result of a call. Waiting counts as progress, so a stall is blamed on its cause."""
        deadline = time.monotonic() + self._timeout_s
        while not await is_done_within(pending, _BEAT_S) and self._failure is None:
            report_progress()
            if time.monotonic() > deadline:
                raise TransportError(f"Nothing moved for {self._timeout_s:g} s.")
        if self._failure is not None:
            raise TransportError(*self._failure.args)
        return pending.result()

    def close(self) -> None:
        self._failure = self._failure or TransportError()
        if not self._latest.done():
            self._engine.interrupt()
        self.buffers = []
        self._thread.submit(self._close_engine)
        self._thread.close(_CLOSE_TIMEOUT_S)

    def _start(self, function: Callable[[Any], Any], argument: Any) -> Pending:
        def job() -> Any:
            try:
                result = self._failure or function(argument)
                self._await_device()
                return result
            except Exception as error:
                self._failure = self._failure or TransportError(f"{type(error).__name__}: {error}")

        self._await_device()
        self._latest = self._thread.submit(job)
        return self._latest

    def _use_device(self, device: torch.device) -> None:
        if device.type != "cpu":
            module = torch.get_device_module(device)
            module.set_device(device)
            module.set_stream(module.Stream())  # so that packing and sending overlap

    def _close_engine(self) -> None:
        try:
            self._engine.close()
        except Exception as error:
            log.warning(f"The sync back end could not be closed: {error!r}")

    def _await_device(self) -> None:
        """Let this thread's kernels finish before a buffer passes to the other thread."""
        if self._device.type != "cpu":
            torch.get_device_module(self._device).current_stream().synchronize()


def _messages(bucket: Bucket, buffer: Tensor, placed: Mapping[Piece, Tensor]) -> list[Tensor]:
    """Each large piece, and each run of small ones. Their sizes do not depend on `placed`."""
    parts = []
    for is_large, group in groupby(bucket, lambda piece: piece.is_large):
        run = list(group)
        if is_large:
            parts += [placed.get(p, p.within(buffer)).view(torch.uint8) for p in run]
        elif run[-1].end > run[0].offset:
            parts.append(buffer[run[0].offset : run[-1].end])
    return parts
