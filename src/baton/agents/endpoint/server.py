"""One loopback server for all open episodes. A request's key says whose turn it is."""

import asyncio
import hashlib
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web

from baton.agents.endpoint import process, response
from baton.agents.endpoint.request import read_request
from baton.agents.endpoint.turns import Complete, Turns
from baton.errors import AgentError
from baton.records import Reply

logger = logging.getLogger(__name__)

_AGENTS_PER_PASS = 16
_BACKLOG = 65535  # a step's episodes all connect at once; the kernel cuts this to its own limit
_MAX_BODY_MB = 256
_MAX_WARNINGS = 50  # some quote the request, so there could be no end of different ones
_SHUTDOWN_TIMEOUT_S = 1


@dataclass(frozen=True, slots=True)
class Endpoint:
    """What an OpenAI client needs to talk to the policy, for one episode."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


class Endpoints:
    """A run's endpoints. A server listens only while one of them is open."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._servers: dict[asyncio.AbstractEventLoop, _Server] = {}
        self._warned: set[str] = set()

    @asynccontextmanager
    async def open(self, complete: Complete) -> AsyncIterator[Endpoint]:
        """Serve `complete`, whose calls may overlap. Leaving cancels those that have not ended."""
        loop = asyncio.get_running_loop()
        # Nothing is awaited before the episode is listed, so no two start or stop one server.
        if loop not in self._servers:
            process.bypass_proxies()
            self._servers[loop] = _Server(self._model, self._warn_once)
        server = self._servers[loop]
        turns, key = Turns(complete, server.stagger), f"sk-{secrets.token_hex(32)}"
        server.episodes[_digest(key)] = turns
        try:
            if shortage := process.make_room(len(server.episodes)):
                self._warn_once(shortage)
            await asyncio.shield(server.started)
            await server.stagger()
            yield Endpoint(server.base_url, key, self._model)
        finally:
            del server.episodes[_digest(key)]
            if is_last := not server.episodes:
                del self._servers[loop]
            if turns.has_unread_reply():
                self._warn_once(
                    "An agent hung up on a turn and never asked again, so its episode holds a "
                    "turn that it did not read. Raise the time-out of the agent's client."
                )
            try:
                await turns.end()
            finally:
                if is_last:
                    await asyncio.shield(server.stop())

    def _warn_once(self, sentence: str) -> None:
        if sentence not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(sentence)
            logger.warning(sentence)


class _Server:
    def __init__(self, model: str, warn: Callable[[str], None]) -> None:
        self.episodes: dict[bytes, Turns] = {}  # by the digest of the key
        self._model, self._warn = model, warn
        self._gate = asyncio.Semaphore(_AGENTS_PER_PASS)
        app = web.Application(client_max_size=_MAX_BODY_MB << 20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_TIMEOUT_S
        )
        self._socket = socket.create_server((process.HOST, 0))
        self.base_url = f"http://{process.HOST}:{self._socket.getsockname()[1]}/v1"
        self.started = asyncio.create_task(self._start())

    async def _start(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=_BACKLOG).start()

    async def stagger(self) -> None:
        """Let only a few agents start or go on in each pass of the loop.

        A client takes milliseconds over a request. Thousands in step make one pass outlast the
        five seconds that the `openai` client allows for connecting, in each of its tries.
        """
        async with self._gate:
            await asyncio.sleep(0)

    async def stop(self) -> None:
        with self._socket:
            await self.started
            # asyncio takes three passes of its loop to hand an accepted connection to aiohttp,
            # and one that is on its way when the server closes would stay open.
            asyncio.get_running_loop().remove_reader(self._socket)
            for _ in range(3):
                await asyncio.sleep(0)
            await self._runner.cleanup()

    async def _handle(self, http: web.Request) -> web.Response:
        answer = await self._answer(http)
        # Few agents close their clients, and each idle connection would hold two files.
        answer.force_close()
        return answer

    async def _answer(self, http: web.Request) -> web.Response:
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        turns = self.episodes.get(_digest(key)) if scheme.lower() == "bearer" else None
        if turns is None:
            reason = "The key is missing or wrong, or its episode has ended. Use endpoint.api_key."
            return response.error(401, reason)
        if (http.method, http.path) == ("GET", "/v1/models"):
            return response.models(self._model)
        if (http.method, http.path) == ("POST", "/v1/chat/completions"):
            return await self._chat(http, turns)
        reason = (
            f"{http.method} {http.path:.80} is not served. Use POST /v1/chat/completions, which "
            "is client.chat.completions.create with base_url=endpoint.base_url."
        )
        return self._refuse(404, reason)

    async def _chat(self, http: web.Request, turns: Turns) -> web.Response:
        try:
            request = read_request(await http.read())
            ask = request.ask()
        except AgentError as error:
            return self._refuse(400, str(error))
        except web.HTTPRequestEntityTooLarge:
            reason = f"The request is over {_MAX_BODY_MB} MB. Shorten its messages."
            return self._refuse(413, reason)
        for caveat in request.caveats(self._model):
            self._warn(caveat)

        is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"  # OpenAI's SDKs send it
        match outcome := await turns.take(ask, is_retry):
            case Reply():
                return response.completion(outcome, request, self._model)
            case None:
                return response.error(401, "The episode ended during this request.")
            case AgentError():
                return response.error(400, str(outcome))
        return response.error(500, f"{type(outcome).__name__}: {outcome}")

    def _refuse(self, status: int, reason: str) -> web.Response:
        # The episode never hears of this request, and an agent may swallow the error.
        self._warn(f"The endpoint refused a request of the agent's. {reason}")
        return response.error(status, reason)


def _digest(key: str) -> bytes:
    """The time that it takes to look a digest up says nothing about the key."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
