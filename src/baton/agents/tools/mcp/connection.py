"""One connection to a server, from its start to its end. All of it runs in one event loop."""

import asyncio
import os
import shutil
import sys
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, TypeVar

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from baton.agents.tools.mcp.settings import Server, filled
from baton.agents.tools.results import describe
from baton.errors import ConfigError

T = TypeVar("T")
# The SDK would report these like a call that the server has read and refused.
_NOT_SERVED = (401, 403, 429, 502, 503, 504)


class Connection:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._stop = asyncio.Event()
        self._cause = "the connection has closed"
        # The SDK's contexts must be left by the task that entered them.
        self.task = asyncio.create_task(self._hold())

    @property
    def is_over(self) -> bool:
        return self._stop.is_set() or self.task.done()

    def close(self) -> None:
        if not self.is_over and not self._ready.done():
            self.task.cancel()
        self._stop.set()

    async def client(self) -> Client:
        return await self.unless_over(asyncio.shield(self._ready))

    async def unless_over(self, work: Awaitable[T]) -> T:
        """Await `work`, or raise ConnectionError as soon as the connection has ended."""
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self.task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
        if task.done() and not task.cancelled():
            return task.result()
        raise ConnectionError(self._cause)

    async def _hold(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                transport = await self._transport(stack)
                # Uncached, so that listing the tools shows whether the server answers.
                client = await stack.enter_async_context(Client(transport, cache=None))
                self._ready.set_result(client)
                await self._stop.wait()
        except Exception as error:
            self._cause = explained(error, self._server)

    async def _transport(self, stack: AsyncExitStack) -> Any:
        server = self._server
        if not server.url:
            return stdio_client(_parameters(server), errlog=sys.__stderr__ or sys.stderr)
        http = httpx2.AsyncClient(
            headers={name: filled(value) for name, value in server.headers.items()},
            timeout=httpx2.Timeout(None),  # tools.timeout_s bounds each call
            limits=httpx2.Limits(max_connections=None),  # or episodes would queue for one
            event_hooks={"response": [_refuse_outage]},
        )
        await stack.enter_async_context(http)
        url = filled(server.url)
        return streamable_http_client(url, http_client=http, keep_open_on_network_error=True)


def explained(error: BaseException, server: Server) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error.__cause__, httpx2.HTTPError):
        error = error.__cause__
    return server.hidden(str(error) if isinstance(error, ConfigError) else describe(error))


async def _refuse_outage(response: httpx2.Response) -> None:
    if response.request.method == "POST" and response.status_code in _NOT_SERVED:
        raise httpx2.NetworkError(f"HTTP {response.status_code}", request=response.request)


def _parameters(server: Server) -> StdioServerParameters:
    command = [filled(part) for part in (server.command or "", *server.args)]
    env = {name: filled(value) for name, value in server.env.items()}
    if os.sep not in command[0] and not shutil.which(command[0], path=env.get("PATH")):
        raise ConfigError(
            f"there is no program called {command[0]}. Install it, and put its arguments in args."
        )
    keeper = Path(__file__).with_name("keeper.py")
    return StdioServerParameters(
        command=sys.executable,
        args=["-I", "-S", str(keeper), str(os.getpid()), *command],
        env=env,
        cwd=server.cwd and Path(filled(server.cwd)).expanduser(),
    )
