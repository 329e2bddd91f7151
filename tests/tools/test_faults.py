"""What a model or a tool does wrong is an observation. An outage never is."""

import asyncio
import http.server
import socket
import subprocess
import sys
import threading
import time
import urllib.request

import httpx2
import pytest

from baton.tools import executor

from .rig import box, counted, episode, eventually, results


def add(a: int, b: int):
    return a + b


def test_wrong_calls_are_observations():
    calls = [("add", "{not json"), "sub", ("add", {"a": "x", "c": 1}), ("add", {"a": 1, "b": 2})]
    with box(add) as toolbox:
        texts, runner = asyncio.run(episode(toolbox, *calls))
    assert texts == [
        "Error: the call could not be read: its arguments are not valid JSON.",
        "Error: there is no tool sub. The tools are: add.",
        "Error: wrong arguments for add. a: Input should be a valid integer, unable to parse "
        "string as an integer; b: Field required; c: Extra inputs are not permitted.",
        "3",
    ]
    assert counted(runner) == {"calls": 4, "malformed": 1, "unknown": 1, "bad_arguments": 1}


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (ValueError(f"no {object()}"), "ValueError: no <object object>"),
        (SystemExit(3), "SystemExit: 3"),
        (KeyboardInterrupt(), "KeyboardInterrupt"),
        (asyncio.CancelledError(), "CancelledError"),
        (TimeoutError("its own"), "TimeoutError: its own"),
        (httpx2.ReadTimeout("slow"), "ReadTimeout: slow"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_exception_is_an_observation_and_is_logged_once(error, text, caplog):
    def plain():
        raise error

    async def waits():
        raise error

    with box([plain, waits]) as toolbox:
        for _ in range(2):
            texts, runner = asyncio.run(episode(toolbox, "plain", "waits"))
            assert texts == [f"Error: {text}"] * 2
            assert counted(runner) == {"calls": 2, "errors": 2}
    assert caplog.text.count("test_faults.py, line") == 2


def test_hung_tools_time_out_and_use_up_no_pool():
    release, begun = threading.Event(), []

    def hang():
        begun.append(1)
        release.wait()

    async def hang_aside():
        await asyncio.to_thread(hang)

    async def run():
        return await asyncio.gather(*(episode(toolbox, "hang", "hang_aside") for _ in range(40)))

    with box([hang, hang_aside], timeout_s=1) as toolbox:
        for texts, runner in asyncio.run(run()):
            assert texts == ["Error: the tool gave no result within 1 s."] * 2
            assert counted(runner) == {"calls": 2, "timeouts": 2}
    assert len(begun) == 80
    release.set()


def test_other_episodes_proceed_beside_a_slow_tool():
    release = threading.Event()

    def slow():
        return release.wait(30)

    async def run():
        waiting = asyncio.create_task(episode(toolbox, "slow"))
        assert (await episode(toolbox, ("add", {"a": 1, "b": 1})))[0] == ["2"]
        release.set()
        assert (await waiting)[0] == ["True"]

    with box([slow, add]) as toolbox:
        asyncio.run(run())


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_endless_loop_is_stopped(is_cancelled):
    threads = []

    def spin():
        threads.append(threading.current_thread())
        while True:
            try:  # noqa: SIM105
                time.sleep(0.001)
            except Exception:
                pass

    async def run():
        task = asyncio.create_task(episode(toolbox, "spin"))
        await asyncio.to_thread(eventually, lambda: threads)
        if is_cancelled:
            task.cancel()
        await asyncio.wait([task])

    with box(spin, timeout_s=0.3) as toolbox:
        asyncio.run(run())
        eventually(lambda: not threads[0].is_alive())


def test_async_tool_that_blocks_costs_only_its_own_call(monkeypatch, caplog):
    monkeypatch.setattr(executor, "_GRACE_S", 0.3)
    blocking, release, runs = threading.Event(), threading.Event(), []

    async def block():
        blocking.set()
        release.wait()

    async def quick():
        runs.append(1)
        return "fine"

    async def run():
        first = asyncio.create_task(episode(toolbox, "block"))
        await asyncio.to_thread(blocking.wait)
        return await episode(toolbox, "quick"), await first

    with box([block, quick], timeout_s=0.5) as toolbox:
        (texts, other), (_, blocker) = asyncio.run(run())
        release.set()
    assert texts == ["fine"] and runs == [1]
    assert counted(other) == {"calls": 1, "retries": 1}
    assert counted(blocker) == {"calls": 1, "timeouts": 1}
    assert caplog.text.count("blocks its event loop") == 1


def test_hung_tools_let_a_profiled_process_go_on_and_exit():
    script = """
import asyncio, cProfile, time
from tools.rig import box, results
def hang(): time.sleep(1000)
async def aside(): await asyncio.to_thread(hang)
with box([hang, aside], timeout_s=0.5) as toolbox:
    print(cProfile.Profile().runcall(results, toolbox, "hang", "aside"))
"""
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}\n{script}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)
    assert done.stdout.count("no result") == 2
    assert not done.stderr


def test_outage_is_retried_so_many_times_and_then_raised():
    tries = []

    def flaky(failures: int):
        tries.append(1)
        if len(tries) <= failures:
            raise ConnectionResetError("gone")
        return "back"

    with box(flaky, retries=2) as toolbox:
        texts, runner = asyncio.run(episode(toolbox, ("flaky", {"failures": 2})))
        assert texts == ["back"]
        assert counted(runner) == {"calls": 1, "retries": 2}
        tries.clear()
        with pytest.raises(ConnectionError, match=r"flaky is out of reach after 3 tries.*gone"):
            results(toolbox, ("flaky", {"failures": 3}))
        assert len(tries) == 3


class Status(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/drop":
            self.send_error(int(self.path[1:]))

    def log_message(self, *_):
        pass


def by_httpx(url: str):
    with httpx2.Client(trust_env=False, verify=False) as client:
        client.get(url).raise_for_status()


def by_urllib(url: str):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)


async def by_aiohttp(url: str):
    import aiohttp

    async with aiohttp.ClientSession(raise_for_status=True) as client:
        await client.get(url)


def wrapped(url: str):
    try:
        by_urllib(url)
    except OSError as error:
        raise RuntimeError("the search failed") from error


@pytest.mark.parametrize("tool", [by_httpx, by_urllib, by_aiohttp, wrapped])
def test_real_clients_outages_are_told_from_refusals(tool):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Status)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with socket.socket() as deaf, server, box(tool, retries=0) as toolbox:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{server.server_port}"
        for down in (
            f"{url}/503",
            f"{url}/429",
            f"{url}/drop",
            f"http://127.0.0.1:{deaf.getsockname()[1]}",
        ):
            with pytest.raises(ConnectionError):
                results(toolbox, (tool.__name__, {"url": down}))
        for refused in (f"{url}/400", f"{url}/404"):
            assert results(toolbox, (tool.__name__, {"url": refused}))[0].startswith("Error: ")
        server.shutdown()


def test_tool_can_say_that_a_connection_error_is_the_models():
    def fetch():
        try:
            raise ConnectionRefusedError
        except ConnectionError:
            raise ValueError("no such site") from None

    with box(fetch) as toolbox:
        assert results(toolbox, "fetch") == ["Error: ValueError: no such site"]
