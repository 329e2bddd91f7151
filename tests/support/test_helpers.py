"""Threads, loops, retries, atomic files and arguments by name."""

import asyncio
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial

import pytest

from baton.support.aio import BackgroundLoop, gather, run_sync
from baton.support.files import atomic_file
from baton.support.plugins import Parameters
from baton.support.retry import backoff, is_outage, retry, retry_async


def test_gather_lets_the_others_clean_up_before_it_raises():
    cleaned = []

    async def wait():
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    async def fail():
        raise KeyError

    async def main():
        with pytest.raises(KeyError):
            await gather([wait(), fail()])
        assert cleaned

    run_sync(main())


def test_run_sync_works_inside_a_loop():
    async def notebook():
        return run_sync(asyncio.sleep(0, "done"))

    assert asyncio.run(notebook()) == "done"


def test_giving_up_cancels_work_on_a_background_loop():
    cancelled = threading.Event()

    async def work():
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    with closing(BackgroundLoop()) as loop:
        assert asyncio.run(loop.run(asyncio.sleep(0, 1))) == 1
        with pytest.raises(TimeoutError):
            loop.run_sync(work(), 0.2)
        assert cancelled.wait(10)


RAISES_IN_A_BLOCKED_THREAD = """
import sys, threading, time
from baton.support.aio import in_thread, raise_in_thread

def observe(*_):
    return observe

def wait():
    ids.append(threading.get_ident())
    gate.acquire()
    return "went on"

ids, gate = [], threading.Lock()
gate.acquire()
result = in_thread(wait)
while not ids or sys._current_frames()[ids[0]].f_lineno != wait.__code__.co_firstlineno + 2:
    time.sleep(0.01)
sys.{hook}(observe)
for error in {errors}:
    raise_in_thread(ids[0], error)
    (lambda: None)()
gate.release()
print(repr(result.exception() or result.result()))
"""


@pytest.mark.parametrize("hook", ["setprofile", "settrace"])
@pytest.mark.parametrize(
    ("errors", "outcome"), [("[KeyError]", "KeyError()"), ("[KeyError, None]", "'went on'")]
)
def test_raising_in_a_blocked_thread_freezes_no_profiler_or_debugger(hook, errors, outcome):
    program = RAISES_IN_A_BLOCKED_THREAD.format(hook=hook, errors=errors)
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert printed.strip() == outcome


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("error", "retries"), [(ConnectionError, 3), (ValueError, 0)])
def test_only_transient_errors_are_retried(is_async, error, retries):
    def attempt():
        raise error

    pauses = []
    arguments = attempt, backoff(1, 3, 3), is_outage, lambda _, pause: pauses.append(pause) or 0
    with pytest.raises(error):
        asyncio.run(retry_async(*arguments)) if is_async else retry(*arguments)
    assert pauses == pytest.approx([1, 2, 3][:retries], rel=0.25)


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    with atomic_file(path := tmp_path / "file") as file:
        file.write("old")
    with pytest.raises(KeyError), atomic_file(path) as file:
        file.write("new")
        raise KeyError
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_arguments_are_bound_by_name():
    async def function(answer, level, scale=1): ...

    parameters = Parameters.of(partial(function, scale=2))
    assert parameters.is_async and parameters.fixed == ("scale",)
    given = parameters.bind({"Answer": 1, "other": 2}, any_case=True)
    assert given == {"answer": 1} and parameters.missing(given) == "level"
    assert Parameters.of(lambda **rest: 0).bind({"other": 2}) == {"other": 2}
