"""The local runtime's workers have a thread of their own, which ends with their group."""

import asyncio
import gc
import platform
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.controller.group import wait_for_driver
from baton.controller.runtime import open_runtime
from baton.device.memory import reusing_memory
from baton.support.aio import BackgroundLoop
from controller.workers import Mixed

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def group():
    with open_runtime("local") as runtime:
        yield runtime.group(runtime.pool(1), Mixed)


def on_worker(group, function):
    return group.execute_rank_zero_sync("evaluate", function)


def test_the_drivers_loop_runs_during_a_long_model_call(group):
    begun, ticked = threading.Event(), threading.Event()

    def compute(_):
        begun.set()
        deadline = time.monotonic() + 60
        while not ticked.is_set() and time.monotonic() < deadline:
            torch.ones(256, 256) @ torch.ones(256, 256)
        return ticked.is_set()

    async def main():
        call = asyncio.create_task(group.call_rank(0, "evaluate", compute))
        while not begun.is_set():
            await asyncio.sleep(0.001)
        for _ in range(20):
            await asyncio.sleep(0.001)
        ticked.set()
        return await call

    assert asyncio.run(main())


def test_workers_get_the_callers_thread_count_and_not_its_grad_mode():
    before = torch.get_num_threads()
    torch.set_num_threads(before + 1)
    try:
        with torch.no_grad(), open_runtime("local") as runtime:
            group = runtime.group(runtime.pool(1), Mixed)
            state = on_worker(group, lambda _: (torch.get_num_threads(), torch.is_grad_enabled()))
    finally:
        torch.set_num_threads(before)
    assert state == (before + 1, True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is glibc's")
@pytest.mark.skipif(torch.cuda.is_available(), reason="only a run on the CPU needs it")
def test_large_tensors_reuse_their_pages_although_other_threads_have_arenas():
    def faults(_):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        torch.ones(2**25)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    together = threading.Barrier(3)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: (bytes(2**12), together.wait()), range(3)))
    with reusing_memory(torch.device("cpu")), open_runtime("local") as runtime:
        group = runtime.group(runtime.pool(1), Mixed)
        assert min(on_worker(group, faults) for _ in range(12)) < 32


def test_closing_interrupts_the_work_finishes_non_blocking_calls_and_frees_the_worker():
    begun, events = threading.Event(), []

    def train(_):
        try:
            begun.set()
            while True:
                torch.ones(64, 64).sum()
        finally:
            events.append("interrupted")

    async def give_up():
        calls = [group.call_rank(0, "evaluate", work) for work in (train, events.append)]
        tasks = [asyncio.create_task(call) for call in calls]
        await asyncio.to_thread(begun.wait)
        assert not any(task.done() for task in tasks)

    with open_runtime("local") as runtime:
        group = runtime.group(runtime.pool(1), Mixed)
        worker, thread = on_worker(group, lambda w: (weakref.ref(w), threading.current_thread()))
        asyncio.run(give_up())
        group.execute_all_async("evaluate", lambda _: events.append("finished"))
    gc.collect()
    assert events == ["interrupted", "finished"]
    assert not thread.is_alive() and worker() is None


def test_closing_spares_the_call_after_work_that_ends_just_then(monkeypatch):
    begun, may_end, next_begun, may_finish = (threading.Event() for _ in range(4))
    running_task, events = BackgroundLoop.running_task.fget, []

    def outdated(loop):
        """The first answer comes when the thread has gone on to the next call."""
        task = running_task(loop)
        if not may_end.is_set():
            may_end.set()
            assert next_begun.wait(60)
            threading.Timer(0.05, may_finish.set).start()
        return task

    def save(_):
        next_begun.set()
        events.append(may_finish.wait(60))

    async def give_up():
        work = group.call_rank(0, "evaluate", lambda _: (begun.set(), may_end.wait(60)))
        task = asyncio.create_task(work)
        await asyncio.to_thread(begun.wait)
        assert not task.done()

    with open_runtime("local") as runtime:
        group = runtime.group(runtime.pool(1), Mixed)
        asyncio.run(give_up())
        group.execute_all_async("evaluate", save)
        monkeypatch.setattr(BackgroundLoop, "running_task", property(outdated))
    assert events == [True]


def test_an_exit_in_a_worker_is_an_error_and_no_hang(group):
    with pytest.raises(RuntimeError, match=r"SystemExit\(3\)"):
        on_worker(group, lambda _: sys.exit(3))
    assert group.to_all() == [(0, None)]


def test_ctrl_c_in_a_backward_pass_ends_the_program_without_an_abort():
    program = """
import signal, torch
from baton.controller import Worker
from baton.controller.runtime import open_runtime
signal.signal(signal.SIGINT, signal.default_int_handler)
def train(_):
    weight = torch.ones(512, 512, requires_grad=True)
    print("training", flush=True)
    while True:
        (weight @ weight).sum().backward()
with open_runtime("local") as runtime:
    runtime.group(runtime.pool(1), Worker).execute_all_sync("__ray_call__", train)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        try:
            assert process.stdout.readline() == "training\n"
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=20)[1]
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT and errors.endswith("KeyboardInterrupt\n")


def test_a_worker_can_wait_until_a_slow_driver_has_reacted(group):
    async def announce(worker):
        worker.gate.set()
        await wait_for_driver()
        return worker.seen[:]

    async def react():
        await group.call("wait_at_gate")
        time.sleep(0.2)
        await group.call("note", "reaction")

    async def main():
        return await asyncio.gather(react(), group.call_rank(0, "evaluate", announce))

    assert asyncio.run(main())[1] == ["reaction"]


def test_an_interruption_that_lands_between_two_tasks_prints_nothing(caplog):
    def fail(error):
        raise error

    async def schedule(error):
        asyncio.get_running_loop().call_soon(fail, error)

    thread = BackgroundLoop()
    for error in (asyncio.CancelledError, ValueError):
        thread.run_sync(schedule(error))
    thread.close()
    assert [record.exc_info[0] for record in caplog.records] == [ValueError]
