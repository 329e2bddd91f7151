"""What agents and the loop may ask of any sampler."""

from typing import Protocol

from baton.records import Completion, Request


class Sampler(Protocol):
    async def generate(self, request: Request) -> Completion:
        """Continue one prompt. Concurrent calls are batched, which leaves their draws unchanged."""

    async def sleep(self) -> None:
        """Give up cache memory before the weights change. No request may be in flight."""

    async def wake(self, version: int) -> None:
        """Serve again, with the weights that `version` steps have made."""
