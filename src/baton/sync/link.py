"""One member's end of a transport: two buffers, an engine, and the thread that it may block."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from baton.controller import Worker
from baton.device.hardware import get_device
from baton.sync.config import TransportSettings, load_engine
from baton.sync.plan import Bucket, Piece, in_place, messages
from baton.sync.transports import CheckpointEngine

log = logging.getLogger(__name__)
_BEAT_S = 0.2
_CLOSE_TIMEOUT_S = 0.5
Pending = asyncio.Future[Any]


class TransportError(Exception):
    """The transport failed or was closed, most likely because of another member."""


def new_buffer(kind: str, size: int) -> Tensor:
    device = torch.device("cpu") if kind == "cpu" else get_device()
    with torch.inference_mode(False):  # other threads write to it
        return torch.empty(size, dtype=torch.uint8, device=device)


class TransportEnd:
    def __init__(
        self, transport: TransportSettings, rank: int, world_size: int, address: str
    ) -> None:
        self.buffers = [new_buffer(transport.device, transport.bucket_bytes) for _ in range(2)]
        self._device = self.buffers[0].device
        self._timeout_s = transport.timeout_s
        self._engine: CheckpointEngine = load_engine(transport.engine)(**transport.options)
        vars(self._engine).update(
            rank=rank, world_size=world_size, address=address, timeout_s=transport.timeout_s
        )
        # On a CPU the copy into a bucket would cost half as much as the transfer itself.
        self._relay = getattr(self._engine, "_relay", None) if transport.device == "cpu" else None
        self._is_connected = False
        self._failure: TransportError | None = None
        self._pending: set[Pending] = set()
        self._calls: SimpleQueue[tuple[Pending, Callable[[Any], Any], Any] | None] = SimpleQueue()
        # A daemon, so that an engine which never returns does not keep the process.
        self._thread = threading.Thread(target=self._serve, name="baton-sync", daemon=True)
        self._thread.start()

    async def prepare(self) -> Any:
        return await self.wait(self._start(self._engine.prepare, tuple(self.buffers)))

    async def connect(self, members: Sequence[Any]) -> None:
        if not self._is_connected:
            await self.wait(self._start(self._engine.connect, members))
            self._is_connected = True

    def bypassing(self, bucket: Bucket, tensors: Mapping[str, Tensor]) -> dict[Piece, Tensor]:
        """The pieces that need not pass through a buffer."""
        return in_place(bucket, tensors) if self._relay else {}

    def move(self, bucket: Bucket, buffer: Tensor, placed: Mapping[Piece, Tensor]) -> Pending:
        """Start to send or to receive. The pieces that are not `placed` are in `buffer`."""
        if self._relay and any(piece.is_large for piece in bucket):
            return self._start(self._relay, messages(bucket, buffer, placed))
        data = buffer[: max(bucket[-1].end, 1)]  # not every transport takes an empty message
        return self._start(self._engine.receive if self._engine.rank else self._engine.send, data)

    async def wait(self, pending: Pending) -> Any:
        """Waiting for another member counts as progress, so that the stall is blamed on it."""
        deadline = time.monotonic() + self._timeout_s
        while not pending.done():
            await asyncio.wait([pending], timeout=_BEAT_S)
            Worker.report_progress()
            if not pending.done() and time.monotonic() > deadline:
                raise TransportError(f"Nothing moved for {self._timeout_s:g} s.")
        if isinstance(result := pending.result(), TransportError):
            raise TransportError(*result.args)
        if not self.buffers:
            raise TransportError  # closed since
        return result

    def close(self) -> None:
        self._failure = self._failure or TransportError()
        if self._pending:
            self._engine.interrupt()
        for pending in list(self._pending):
            self._report(pending, self._failure)
        self.buffers = []
        self._calls.put(None)
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _start(self, function: Callable[[Any], Any], argument: Any) -> Pending:
        pending = asyncio.get_running_loop().create_future()
        if self._failure is not None:
            pending.set_result(self._failure)
            return pending
        self._await_device()
        self._pending.add(pending)
        self._calls.put((pending, function, argument))
        return pending

    def _serve(self) -> None:
        if self._device.type != "cpu":
            module = torch.get_device_module(self._device)
            module.set_device(self._device)
            module.set_stream(module.Stream())  # so that packing and sending overlap
        while (call := self._calls.get()) is not None:
            pending, function, argument = call
            try:
                result = self._failure or function(argument)
                self._await_device()
            except Exception as error:
                result = self._failure = self._failure or TransportError(
                    f"{type(error).__name__}: {error}"
                )
            self._report(pending, result)
        try:
            self._engine.close()
        except Exception as error:
            log.warning(f"The sync back end could not be closed: {error!r}")

    def _report(self, pending: Pending, result: Any) -> None:
        def settle() -> None:
            self._pending.discard(pending)
            if not pending.done():
                pending.set_result(result)

        with suppress(RuntimeError):  # its loop has closed, so nobody waits
            pending.get_loop().call_soon_threadsafe(settle)

    def _await_device(self) -> None:
        """Let this thread's kernels finish before a buffer passes to the other thread."""
        if self._device.type != "cpu":
            torch.get_device_module(self._device).current_stream().synchronize()
