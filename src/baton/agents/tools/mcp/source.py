"""An MCP server's tools. All episodes share one connection, which is made anew when it is lost."""

import asyncio
import json
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any

from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from baton.agents.threads import Loop
from baton.agents.tools.mcp.connection import Connection, explained
from baton.agents.tools.mcp.settings import Server
from baton.agents.tools.results import left_out
from baton.agents.tools.schemas import tool_schema
from baton.agents.tools.tool import Arguments, Failure, Result, Run, Source, timed_out
from baton.errors import ConfigError, suggestion
from baton.records import Prompt

_START_S = 60.0  # at least: npx and uvx first download the server
_ANSWER_S = 10.0  # for a server to show that it is alive
_CLOSE_S = 15.0  # the SDK closes a server's input, then terminates it, then kills it


class ServerSource(Source):
    def __init__(self, server: Server, timeout_s: float) -> None:
        self._server, self._timeout_s = server, timeout_s
        self.origin = server.label
        self._loop = Loop()  # no tool of the user's can block this one
        self._connections: list[Connection] = []

    def start(self) -> None:
        try:
            tools = {tool.name: tool for tool in self._loop.submit(self._listed()).result()}
        except Exception as error:
            cause = explained(error, self._server).removeprefix("ConnectionError: ")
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
        self.schemas = [
            tool_schema(name, tools[name].description, tools[name].input_schema)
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

    def open(self, prompt: Prompt) -> AbstractAsyncContextManager[Run]:
        return nullcontext(self._run)

    async def _run(self, name: str, arguments: Arguments) -> Result:
        return await asyncio.wrap_future(self._loop.submit(self._call(name, arguments)))

    async def _connected(self) -> tuple[Connection, Client]:
        if not self._connections or self._connections[-1].is_over:
            closing = [each for each in self._connections if not each.task.done()]
            self._connections = [*closing, Connection(self._server)]
        connection, start_s = self._connections[-1], max(self._timeout_s, _START_S)
        try:
            return connection, await asyncio.wait_for(connection.client(), start_s)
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

    async def _call(self, name: str, arguments: Arguments) -> Result:
        connection, client = await self._connected()
        try:
            async with asyncio.timeout(self._timeout_s):
                result = await connection.unless_over(client.call_tool(name, arguments))
        except Exception as error:
            # Only a server that still answers has failed because of this call.
            is_alive = await _answers(connection, client)
            if not is_alive:
                connection.close()
            is_late = isinstance(error, TimeoutError)
            cause = "it has stopped answering" if is_late else explained(error, self._server)
            if not is_alive or isinstance(error, ConnectionClosedError | SessionNotFoundError):
                raise ConnectionError(f"{self.origin}: {cause}") from None
            raise (timed_out(self._timeout_s) if is_late else Failure("errors", cause)) from None
        text = self._text(result)
        if result.is_error:
            raise Failure("errors", text)
        return Result(text)

    def _text(self, result: Any) -> str:
        if not result.content and result.structured_content is not None:
            return json.dumps(result.structured_content, ensure_ascii=False)
        parts = []
        for block in result.content:
            text = getattr(getattr(block, "resource", block), "text", None)
            if block.type == "resource_link":
                text = str(block.uri)
            parts.append(left_out(block.type, self.origin) if text is None else text)
        return "\n".join(parts)


async def _answers(connection: Connection, client: Client) -> bool:
    if connection.is_over:
        return False
    try:
        await asyncio.wait_for(connection.unless_over(client.list_tools()), _ANSWER_S)
    except Exception:
        return False
    return True
