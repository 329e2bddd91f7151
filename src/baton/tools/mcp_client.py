"""The tools of an MCP server, through the official SDK."""

import asyncio
import json
import os
import re
import shutil
import sys
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from baton.errors import ConfigError, suggestion
from baton.support.aio import BackgroundLoop
from baton.support.callables import located
from baton.support.reaper import reaped
from baton.tools import base
from baton.tools.base import Arguments, Piece, ToolError, ToolResult, ToolSource
from baton.tools.mcp_config import McpConfig, filled

T = TypeVar("T")

# The SDK would report these like a call that the server has read and refused.
_NOT_SERVED = (401, 403, 429, 502, 503, 504)
_START_S = 60.0  # at least: npx and uvx first download the server
_ANSWER_S = 10.0  # for a server to show that it is alive
_CLOSE_S = 15.0  # the SDK closes a server's input, then terminates it, then kills it


class _McpConnection:
    """One connection to a server, from its start to its end. All of it runs in one event loop."""

    def __init__(self, server: McpConfig) -> None:
        self._server = server
        self.ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._stop = asyncio.Event()
        self._cause = "the connection has closed"
        # The SDK's contexts must be left by the task that entered them.
        self.task = asyncio.create_task(self._hold())

    @property
    def is_over(self) -> bool:
        return self._stop.is_set() or self.task.done()

    def close(self) -> None:
        if not self.is_over and not self.ready.done():
            self.task.cancel()
        self._stop.set()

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

    async def answers(self, client: Client) -> bool:
        with suppress(Exception):
            if not self.is_over:
                await asyncio.wait_for(self.unless_over(client.list_tools()), _ANSWER_S)
                return True
        return False

    async def _hold(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                transport = await self._transport(stack)
                # Uncached, so that listing the tools shows whether the server answers.
                client = await stack.enter_async_context(Client(transport, cache=None))
                self.ready.set_result(client)
                await self._stop.wait()
        except Exception as error:
            self._cause = _explained(error, self._server)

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


class McpSource(ToolSource):
    """A server's tools. All episodes share one connection, which is made anew when it is lost."""

    def __init__(self, server: McpConfig, timeout_s: float) -> None:
        self._server, self._timeout_s, self.origin = server, timeout_s, server.label
        self._loop = BackgroundLoop()  # no tool of the user's can block this one
        self._connections: list[_McpConnection] = []

    def start(self) -> None:
        try:
            tools = {tool.name: tool for tool in self._loop.run_sync(self._listed())}
        except Exception as error:
            cause = _explained(error, self._server).removeprefix("ConnectionError: ")
            raise ConfigError(
                f"tools.use has {self.origin}, which did not answer: {cause}\n"
                "Check that it runs by itself, and what it printed above."
            ) from None
        for name in self._server.tools or ():
            if name not in tools:
                raise ConfigError(
                    f"tools.use asks {self.origin} for the tool {name}, which it does not have."
                    f"{suggestion(name, tools)} It has: {', '.join(tools) or 'none'}."
                )
        if not tools:
            raise ConfigError(f"tools.use has {self.origin}, which has no tools. Leave it out.")
        self.url = self._server.url and filled(self._server.url)
        self.schemas = [
            base.tool_schema(name, tools[name].description, tools[name].input_schema)
            for name in self._server.tools or tools
        ]

    def close(self) -> None:
        async def close() -> None:
            for connection in self._connections:
                connection.close()
            await asyncio.gather(*(c.task for c in self._connections), return_exceptions=True)

        with suppress(TimeoutError):
            self._loop.submit(close()).result(_CLOSE_S)
        self._loop.close(_CLOSE_S)

    async def call(self, name: str, arguments: Arguments) -> ToolResult:
        return await self._loop.run(self._call(name, arguments))

    async def _connected(self) -> tuple[_McpConnection, Client]:
        if not self._connections or self._connections[-1].is_over:
            closing = [each for each in self._connections if not each.task.done()]
            self._connections = [*closing, _McpConnection(self._server)]
        connection, start_s = self._connections[-1], max(self._timeout_s, _START_S)
        try:
            ready = connection.unless_over(asyncio.shield(connection.ready))
            return connection, await asyncio.wait_for(ready, start_s)
        except TimeoutError:
            connection.close()
            raise ConnectionError(f"it was silent for {start_s:g} s") from None

    async def _listed(self) -> list[Any]:
        connection, client = await self._connected()
        tools, cursor = [], None
        async with asyncio.timeout(max(self._timeout_s, _START_S)):
            while True:
                page = await connection.unless_over(client.list_tools(cursor=cursor))
                tools += page.tools
                if not (cursor := page.next_cursor):
                    return tools

    async def _call(self, name: str, arguments: Arguments) -> ToolResult:
        connection, client = await self._connected()
        try:
            async with asyncio.timeout(self._timeout_s):
                result = await connection.unless_over(client.call_tool(name, arguments))
        except Exception as error:
            # Only a server that still answers has failed because of this call.
            is_alive = await connection.answers(client)
            if not is_alive:
                connection.close()
            is_late = isinstance(error, TimeoutError)
            cause = "it has stopped answering" if is_late else _explained(error, self._server)
            if not is_alive or isinstance(error, ConnectionClosedError | SessionNotFoundError):
                raise ConnectionError(f"{self.origin}: {cause}") from None
            fault = base.timed_out(self._timeout_s) if is_late else ToolError("errors", cause)
            raise fault from None
        pieces = _pieces(result)
        if result.is_error:
            raise ToolError("errors", "".join(base.as_text(p, self.origin) for p in pieces))
        return ToolResult(pieces)


def _pieces(result: Any) -> list[Piece]:
    if not result.content and result.structured_content is not None:
        return [json.dumps(result.structured_content, ensure_ascii=False)]
    return [piece for block in result.content for piece in ("\n", _piece(block))][1:]


def _piece(block: Any) -> Piece:
    if block.type == "resource_link":
        return str(block.uri)
    held = getattr(block, "resource", block)
    if (text := getattr(held, "text", None)) is not None:
        return text
    if block.type != "image" and not (getattr(held, "mime_type", "") or "").startswith("image/"):
        return base.LeftOut(block.type)
    encoded = block.data if block.type == "image" else held.blob
    return base.image_piece(f"data:;base64,{encoded}", allows_paths=False)


def _explained(error: BaseException, server: McpConfig) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error.__cause__, httpx2.HTTPError):
        error = error.__cause__
    return server.hidden(str(error) if isinstance(error, ConfigError) else base.describe(error))


async def _refuse_outage(response: httpx2.Response) -> None:
    if response.request.method == "POST" and response.status_code in _NOT_SERVED:
        raise httpx2.NetworkError(f"HTTP {response.status_code}", request=response.request)


def _parameters(server: McpConfig) -> StdioServerParameters:
    command = [filled(part) for part in (server.command or "", *server.args)]
    command = [str(located(part)) if re.fullmatch(r"/.*\.py", part) else part for part in command]
    env = {name: filled(value) for name, value in server.env.items()}
    if os.sep not in command[0] and not shutil.which(command[0], path=env.get("PATH")):
        raise ConfigError(
            f"there is no program called {command[0]}. Install it, and put its arguments in args."
        )
    # The SDK would leave the children of a server that exits, and a busy one if baton is killed.
    program, *args = reaped(command)
    cwd = server.cwd and located(filled(server.cwd))
    return StdioServerParameters(command=program, args=args, env=env, cwd=cwd)
