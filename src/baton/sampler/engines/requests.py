"""The requests in flight in a host. One ends at its stop id, at its length or by an abort."""

import asyncio
from dataclasses import replace

from baton.errors import TrainingError
from baton.records import Request, StopReason
from baton.sampler.engines.backend import Backend, Sampled

_RETRY_S = 1.0


class Requests:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._ended: dict[str, asyncio.Future[None]] = {}
        self._aborted: set[str] = set()

    async def generate(self, key: str, request: Request) -> tuple[Sampled, StopReason]:
        self._ended[key] = asyncio.get_running_loop().create_future()
        try:
            return await self._generate(key, request)
        finally:
            self._ended.pop(key).set_result(None)
            self._aborted.discard(key)

    async def abort(self, only: str | None = None) -> None:
        """End one request or all, and return once they have."""
        keys = [key for key in self._ended if only in (None, key)]
        self._aborted.update(keys)
        while keys:  # an abort can overtake its request on the way to an engine's scheduler
            ended = [self._ended[key] for key in keys]
            await self._backend.abort(keys)
            await asyncio.wait(ended, timeout=_RETRY_S)
            keys = [key for key in keys if key in self._ended]

    async def _generate(self, key: str, request: Request) -> tuple[Sampled, StopReason]:
        whole = Sampled([], [])
        while True:
            part = await self._backend.generate(key, request)
            whole.token_ids.extend(part.token_ids)
            whole.logprobs.extend(part.logprobs)
            count = len(part.token_ids)
            if count and part.token_ids[-1] in request.stop_ids:
                return whole, StopReason.STOP
            if count == request.max_tokens:
                return whole, StopReason.LENGTH
            if key in self._aborted:
                return whole, StopReason.ABORT
            if not count:
                raise TrainingError(
                    f"The engine gave up a request after {len(request.prompt_ids)} tokens. Raise "
                    "any limit on lengths or on the cache in rollout.engine_kwargs."
                )
            # Some engines also stop at the end ids in the model's own files.
            request = replace(
                request,
                prompt_ids=(*request.prompt_ids, *part.token_ids),
                max_tokens=request.max_tokens - count,
                sampled=request.sampled + count,
            )
