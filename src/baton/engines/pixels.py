"""An image's way to an engine: the learner's processor prepares it, and it is sent once."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import torch

from baton.engines.sharing import share
from baton.images import ImageRef
from baton.model.processor import Processor

_IDLE_BYTES = 2**28  # of pixels that no request needs now, and an episode's next turn may
_IDLE_IMAGES = 256


class PixelSender:
    """Keeps the pixels of the requests in flight in an engine's process, by their digests."""

    def __init__(
        self, processor: Processor, dtype: torch.dtype, call: Callable[..., object]
    ) -> None:
        """`call` takes a method of the engine and its arguments, and waits for the answer."""
        self._processor, self._dtype, self._call = processor, dtype, call
        self._thread = ThreadPoolExecutor(1, "pixels")  # one, so an image's calls keep their order
        self._sent: dict[str, Future[int]] = {}  # each gives its bytes
        self._users: Counter[str] = Counter()
        self._idle: dict[str, int] = {}  # their bytes, the oldest first
        self._aborts = 0

    @asynccontextmanager
    async def holding(self, images: Iterable[ImageRef]) -> AsyncIterator[bool]:
        """Gives whether the engine has them all, which it may not after an `abort`."""
        wanted, aborts = {image.digest: image for image in images}, self._aborts
        for digest, image in wanted.items():
            self._users[digest] += 1
            self._idle.pop(digest, None)
            if digest not in self._sent or self._sent[digest].cancelled():
                self._sent[digest] = self._thread.submit(self._send, image)
        try:
            sent = [self._sent[digest] for digest in wanted]
            # Shielded, as other requests wait for the same images.
            results = await asyncio.shield(
                asyncio.gather(*map(asyncio.wrap_future, sent), return_exceptions=True)
            )
            if errors := [each for each in results if isinstance(each, Exception)]:
                raise errors[0]
            yield aborts == self._aborts
        finally:
            for digest in wanted:
                self._release(digest)

    def abort(self) -> None:
        self._aborts += 1
        for each in self._sent.values():
            each.cancel()

    def close(self) -> None:
        self.abort()
        self._thread.shutdown(wait=False)

    def _send(self, image: ImageRef) -> int:
        inputs = self._processor.inputs(image)
        with share(
            (name, values.to(self._dtype) if values.is_floating_point() else values)
            for name, values in inputs.items()
            if name.startswith(("pixel_", "image_"))
        ) as tensors:
            self._call("add_image", image.digest, tensors)
        return tensors.size

    def _release(self, digest: str) -> None:
        self._users[digest] -= 1
        if self._users[digest]:
            return
        del self._users[digest]
        sent = self._sent[digest]
        if sent.cancel() or not sent.done() or sent.exception():
            return self._drop(digest)
        self._idle[digest] = max(sent.result(), _IDLE_BYTES // _IDLE_IMAGES)
        while sum(self._idle.values()) > _IDLE_BYTES:
            self._drop(next(iter(self._idle)))

    def _drop(self, digest: str) -> None:
        del self._sent[digest]
        self._idle.pop(digest, None)
        with suppress(RuntimeError):  # it has been closed
            self._thread.submit(self._call, "drop_image", digest)
