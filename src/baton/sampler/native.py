"""The native sampler: continuous batching in this process, on a policy's own weights."""

import asyncio
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from baton.device.hardware import release_memory
from baton.model import Policy
from baton.records import Completion, Request, StopReason
from baton.sampler.batched import BatchedEngine
from baton.sampler.draws import choose
from baton.sampler.engine import Engine, Job
from baton.sampler.plain import PlainEngine, cache_is_exact

# Of the event loop between two tokens. A tool's call or an HTTP request takes dozens.
_AGENTS_PASSES = 32


class NativeSampler:
    """Runs on the event loop, which gets a turn after each token."""

    def __init__(self, policy: Policy, cache_bytes: int, *, weights_move: bool = False) -> None:
        """`weights_move` says that the weights are at other addresses after each sleep."""
        self._policy = policy
        self._engine: Engine = (
            BatchedEngine(policy, cache_bytes, weights_move)
            if policy.fast
            else PlainEngine(policy, cache_is_exact(policy))
        )
        self._version: int | None = 0  # None while asleep
        self._waiting: deque[Job] = deque()
        self._results: dict[Job, asyncio.Future[Completion]] = {}
        self._server: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Completion:
        if self._version is None:
            raise RuntimeError("The sampler is asleep. Call wake() before generate().")
        if not request.prompt_ids or request.max_tokens < 1:
            raise ValueError("A request needs a prompt, and room for at least one token.")
        job = Job(request)
        result = self._results[job] = asyncio.get_running_loop().create_future()
        self._waiting.append(job)
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        return await result

    async def abort(self) -> None:
        if self._results:
            for job, result in self._results.items():
                if not result.done():
                    result.set_result(self._completion(job, StopReason.ABORT))
            self._forget()

    async def begin(self) -> None:
        """The weights are the policy's, and are filled in place."""

    async def load(self, weights: Sequence[tuple[str, Tensor]]) -> None:
        with torch.no_grad():
            for name, values in weights:
                self._policy.model.get_parameter(name).copy_(values)

    def close(self) -> None:
        """It has no process of its own."""

    async def sleep(self) -> None:
        if not all(result.done() for result in self._results.values()):
            raise RuntimeError("The sampler cannot sleep while requests are in flight.")
        if self._server and not self._server.done():
            await self._server  # it has only cancelled requests left to drop
        self._version = None
        self._engine.reset()
        release_memory(self._policy.device)

    async def wake(self, version: int) -> None:
        if self._version is not None:
            await self.sleep()  # a cache never outlives the weights that filled it
        self._version = version

    async def _serve(self) -> None:
        try:
            while self._results:
                # Callers that start together are batched together, however deep their tasks nest.
                has_turns = any(job.request.may_continue for job in self._results)
                for _ in range(_AGENTS_PASSES if has_turns else 0):
                    await asyncio.sleep(0)
                waiting = -1
                while waiting != (waiting := len(self._waiting)):
                    await asyncio.sleep(0)
                with torch.inference_mode() if self._policy.fast else torch.no_grad():
                    self._step()
        except BaseException as error:
            for result in self._results.values():
                if isinstance(error, Exception) and not result.done():
                    result.set_exception(error)
                result.cancel()
            self._forget()
            if not isinstance(error, Exception):
                raise

    def _forget(self) -> None:
        self._results.clear()
        self._waiting.clear()
        self._engine.reset()  # its cache may name slots that were never filled

    def _step(self) -> None:
        engine = self._engine
        while self._waiting:
            if self._results[self._waiting[0]].cancelled():
                del self._results[self._waiting[0]]
            elif not engine.admit(self._waiting[0]):
                break
            self._waiting.popleft()
        if not self._results:
            return
        jobs, logits = engine.advance()
        rows = [(job, job.branch + ahead) for job in jobs for ahead in range(len(job.draft) + 1)]
        requests, positions = [job.request for job, _ in rows], [position for _, position in rows]
        chosen = zip(*choose(logits, requests, positions), strict=True)
        for job in jobs:
            draft, job.draft = job.draft, []
            # A draw counts only if all before it came out as drafted, so drafts change no token.
            for guess, (token, logprob) in [(guess, next(chosen)) for guess in [*draft, None]]:
                if not self._extend(job, token, logprob) or token != guess:
                    break

    def _extend(self, job: Job, token: int, logprob: float) -> bool:
        """Returns whether the job goes on."""
        job.tokens.append(token)
        job.logprobs.append(logprob)
        stopped, cancelled = token in job.request.stop_ids, self._results[job].cancelled()
        if not (stopped or cancelled or len(job.tokens) == job.request.max_tokens):
            return True
        result = self._results.pop(job)
        if not cancelled:
            reason = StopReason.STOP if stopped else StopReason.LENGTH
            result.set_result(self._completion(job, reason))
        self._engine.release(job)
        return False

    def _completion(self, job: Job, reason: StopReason) -> Completion:
        assert self._version is not None
        return Completion(
            tuple(job.tokens),
            tuple(job.logprobs),
            (self._version,) * len(job.tokens),
            reason,
            self._engine.routes(job) if job.request.wants_routes and job.tokens else b"",
        )
