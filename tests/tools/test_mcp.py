"""MCP servers, as real processes."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from liveness import is_running

from baton.errors import ConfigError

from .rig import box, counted, episode, eventually, results

SERVER = str(Path(__file__).with_name("mcp_server.py"))
STDIO = {"command": sys.executable, "args": [SERVER]}
ADD = ("add", {"a": 1, "b": 2})


def have_ended(pids):
    return not any(map(is_running, pids))


def pids_of(toolbox):
    return [int(pid) for pid in results(toolbox, "pids")[0].split()]


def test_server_of_a_file_serves_restarts_and_leaves_no_child(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "from-the-environment")
    servers = {"on": STDIO | {"env": {"API_KEY": "${MY_TOKEN}"}}, "off": {"disabled": True}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    with box(str(tmp_path / "mcp.json"), timeout_s=2, retries=1) as toolbox:
        assert toolbox.schemas_for({})[0]["function"] == {
            "name": "add",
            "description": "Add two numbers.",
            "parameters": {
                "type": "object",
                "properties": {
                    "a": {"type": "integer"},
                    "b": {"type": "integer", "nullable": True},
                },
                "required": ["a"],
            },
        }
        variables = [("variable", {"name": name}) for name in ("API_KEY", "MY_TOKEN")]
        calls = [ADD, *variables, "picture", "slow", "refuse", ("add", {"a": "x"})]
        texts, runner = asyncio.run(episode(toolbox, *calls))
        assert texts[:4] == ["3", "from-the-environment", "unset", "[image left out]"]
        assert texts[4] == "Error: the tool gave no result within 2 s."
        assert "not today" in texts[5] and "valid integer" in texts[6]
        assert counted(runner) == {"calls": 7, "timeouts": 1, "errors": 2}

        first = pids_of(toolbox)
        os.kill(first[0], signal.SIGKILL)
        assert results(toolbox, ADD) == ["3"]
        second = pids_of(toolbox)
    assert first[0] != second[0]
    eventually(lambda: have_ended(first + second))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["crash", "freeze"])
def test_server_that_dies_or_freezes_is_an_outage_and_is_replaced(fault, monkeypatch):
    monkeypatch.setattr("baton.tools.mcp_client._ANSWER_S", 0.5)
    with box(STDIO, timeout_s=2, retries=0) as toolbox:
        pids = pids_of(toolbox)
        with pytest.raises(ConnectionError, match="MCP server"):
            results(toolbox, fault)
        assert results(toolbox, ADD) == ["3"]
    eventually(lambda: have_ended(pids))


@pytest.mark.slow
def test_busy_server_ends_when_baton_is_killed():
    script = f"""
import sys
sys.path[:0] = {sys.path!r}
from tools.rig import box, results
with box({STDIO!r}, timeout_s=1000) as toolbox:
    print(*results(toolbox, "pids"), flush=True)
    results(toolbox, "freeze")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as run:
        pids = [int(pid) for pid in run.stdout.readline().split()]
        run.kill()
    assert len(pids) == 2
    eventually(lambda: have_ended(pids))


@pytest.fixture
def http_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        command = [sys.executable, SERVER, str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
    with process:
        yield url, process
        process.kill()


def test_http_server(http_server, monkeypatch):
    url, process = http_server
    monkeypatch.setenv("MY_TOKEN", "test-token")
    server = {"url": url, "headers": {"Authorization": "Bearer ${MY_TOKEN}"}}
    with pytest.raises(ConfigError, match="HTTP 401"), box(url):
        pass
    with pytest.raises(ConfigError, match="Did you mean add"), box(server | {"tools": ["ad"]}):
        pass

    async def group():
        calls = (episode(toolbox, ("add", {"a": n})) for n in range(8))
        return [texts for texts, _ in await asyncio.gather(*calls)]

    with box(server | {"tools": ["fail_next", "add"]}, retries=1) as toolbox:
        assert [s["function"]["name"] for s in toolbox.schemas_for({})] == ["fail_next", "add"]
        assert asyncio.run(group()) == [[str(n)] for n in range(8)]
        results(toolbox, ("fail_next", {"status": 503}))
        texts, runner = asyncio.run(episode(toolbox, ADD))
        assert (texts, counted(runner)) == (["3"], {"calls": 1, "retries": 1})
        process.kill()
        process.wait()
        with pytest.raises(ConnectionError, match="after 2 tries"):
            results(toolbox, ADD)


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"command": "no-such-program --flag"}, "no program called"),
        ({"command": sys.executable, "args": ["-c", ""]}, "did not answer"),
        (STDIO | {"env": {"A": "${NOT_SET_ANYWHERE}"}}, "NOT_SET_ANYWHERE, which is not set"),
        (STDIO | {"arg": []}, "unknown key arg. Did you mean args"),
        (STDIO | {"url": "http://127.0.0.1/"}, "either a command or a url"),
        (STDIO | {"headers": {"A": "b"}}, "does not use"),
        (STDIO | {"type": "sse"}, "type: Input should be"),
        (STDIO | {"env": {"GITHUB_TOKEN": "hunter2"}}, "GITHUB_TOKEN as plain text"),
        ({"command": "x", "args": ["--api-key", "hunter2"]}, "api-key as plain text"),
        ({"url": "http://127.0.0.1/", "headers": {"Authorization": "hunter2"}}, "plain text"),
        ({"url": "http://127.0.0.1/?apiKey=hunter2"}, "apiKey as plain text"),
        ({"url": "http://me:hunter2@127.0.0.1/"}, "password as plain text"),
    ],
)
def test_bad_server_is_refused_without_showing_secrets(server, message):
    with pytest.raises(ConfigError, match=message) as caught, box(server):
        pass
    assert "hunter2" not in str(caught.value)


def test_missing_sdk_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "baton.tools.mcp_client", None)
    with pytest.raises(ConfigError, match=r"pip install 'mcp[<>]"), box(STDIO):
        pass


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "a appears twice"),
        ('{"mcpServers": {"a": {"command": "x"}}, "tools": ["add"]}', "has both"),
        ('{"mcpServers": {},}', "not valid JSON"),
    ],
)
def test_no_part_of_a_file_is_dropped(tmp_path, text, message):
    (tmp_path / "mcp.json").write_text(text, encoding="utf-8-sig")
    with pytest.raises(ConfigError, match=message), box(str(tmp_path / "mcp.json")):
        pass
