"""A real MCP server: on its standard streams, or over HTTP on the socket that it is given."""

import asyncio
import os
import socket
import subprocess
import sys
import time

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")
statuses = []


@server.tool()
def add(a: int, b: int | None = None) -> int:
    """Add two numbers."""
    return a + (b or 0)


@server.tool()
def refuse() -> str:
    raise ToolError("not today")


@server.tool()
def picture(digits: str = "706e67") -> Image:
    return Image(data=bytes.fromhex(digits), format="png")


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def pids() -> str:
    """Start a child, and give its id and the server's."""
    child = subprocess.Popen(["sleep", "1000"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    return f"{os.getpid()} {child.pid}"


@server.tool()
async def slow() -> str:
    await asyncio.sleep(1000)


@server.tool()
async def freeze() -> str:
    time.sleep(1000)


@server.tool()
def crash() -> str:
    os._exit(1)


@server.tool()
def fail_next(status: int) -> str:
    statuses.append(status)
    return "armed"


def guarded(app):
    async def handle(scope, receive, send):
        if scope["type"] == "http":
            if dict(scope["headers"]).get(b"authorization") != b"Bearer test-token":
                statuses.append(401)
            if statuses:
                await send({"type": "http.response.start", "status": statuses.pop()})
                return await send({"type": "http.response.body"})
        await app(scope, receive, send)

    return handle


if __name__ == "__main__":
    if len(sys.argv) == 1:
        server.run()
    else:
        import uvicorn

        config = uvicorn.Config(guarded(server.streamable_http_app()), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
