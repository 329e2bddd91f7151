"""What the worker processes promise: isolation, true time-outs, and nothing left behind."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from rewards.scoring import FAILED, eventually, group, has_ended, prompt, score, scorer, values

from baton.errors import RewardError
from baton.rewards.pool import RewardPool


def misbehave(response):
    match response:
        case "loop":
            while True:
                pass
        case "regex":
            re.match("(a+)+$", "a" * 64 + "b")
        case "raise":
            raise ValueError("no good")
        case "exit":
            sys.exit(0)
        case "_exit":
            os._exit(3)
        case "segfault":
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGSEGV)
    return 1


async def misbehave_async(response):
    await asyncio.sleep(600 if response == "wait" else 0)
    return misbehave(response)


def test_more_hangs_than_workers_are_each_killed_and_later_rows_still_score():
    scores = score(misbehave, ["loop", "regex", "loop", "ok"], workers=2, timeout_s=0.7)
    assert values(scores) == [FAILED, FAILED, FAILED, 1]
    assert "killed after 0.7 s" in scores[1].error


def test_a_time_out_kills_the_processes_that_the_call_started(tmp_path):
    def reward(response):
        children = [subprocess.Popen(["sleep", "60"], start_new_session=new) for new in (0, 1)]
        (tmp_path / "pids").write_text(f"{os.getpid()} {children[0].pid} {children[1].pid}")
        time.sleep(60)

    with scorer(reward, timeout_s=1) as running:
        asyncio.run(running.score(group("a")))
        eventually(lambda: all(map(has_ended, (tmp_path / "pids").read_text().split())))


@pytest.mark.parametrize("function", [misbehave, misbehave_async])
def test_a_crash_fails_only_its_own_row(function):
    scores = score(function, ["ok", "raise", "exit", "_exit", "ok", "segfault", "ok"])
    assert values(scores) == [1, FAILED, FAILED, FAILED, 1, FAILED, 1]
    errors = [each.error for each in scores if each.error]
    causes = ['raise ValueError("no good")', "SystemExit", "status 3", "Segmentation fault"]
    for error, cause in zip(errors, causes, strict=True):
        assert f"{function.__name__} failed on train.csv, line 7" in error
        assert cause in error


@pytest.mark.parametrize("awaited", [False, True])
def test_quick_calls_go_several_at_a_time_and_each_runs_once(tmp_path, monkeypatch, awaited):
    sizes, plain = [], RewardPool._run
    monkeypatch.setattr("baton.rewards.pool._QUICK_S", 60)
    monkeypatch.setattr(RewardPool, "_run", lambda *a: sizes.append(len(a[2])) or plain(*a))

    def reward(response):
        with (tmp_path / "calls").open("a") as file:
            print(response, file=file)
        return (misbehave_async if awaited else misbehave)(response)

    responses = ["a", "b", "loop", "c", "d", "_exit", "e", "f"]
    scores = score(reward, responses, timeout_s=0.7)
    assert values(scores) == [1, 1, FAILED, 1, 1, FAILED, 1, 1]
    assert "killed after" in scores[2].error and "status 3" in scores[5].error
    assert (tmp_path / "calls").read_text().split() == responses
    assert sizes == [1, 7, 1, 4, 1, 1]


@pytest.mark.parametrize("hang", ["wait", "loop"])
def test_an_async_hang_fails_only_its_own_row(hang):
    scores = score(misbehave_async, ["ok", hang, "ok"], timeout_s=0.7)
    assert values(scores) == [1, FAILED, 1]
    assert "killed after" in scores[1].error


def test_async_calls_overlap_in_one_worker():
    barrier = []

    async def reward(response):
        barrier.append(response)
        while len(barrier) < 8:
            await asyncio.sleep(0.01)
        return 1

    assert values(score(reward, "abcdefgh", timeout_s=2)) == [1] * 8


def test_an_async_call_is_not_charged_for_the_time_that_others_block():
    async def reward(response):
        await asyncio.sleep(0.01)
        time.sleep(0.25)
        await asyncio.sleep(0.01)
        return 1

    assert values(score(reward, "abcdef", timeout_s=1)) == [1] * 6


def test_the_clock_leaves_out_imports_queueing_and_a_blocked_event_loop(tmp_path):
    file = tmp_path / "slow.py"
    file.write_text(
        "import time\ntime.sleep(1.2)\ndef compute_score(response):\n  time.sleep(0.2)\n  return 1"
    )

    async def run(running):
        scoring = asyncio.create_task(running.score(group("abcdefg")))
        await asyncio.sleep(1.6)
        time.sleep(1.2)
        return await scoring

    with scorer(str(file), timeout_s=1) as running:
        assert values(asyncio.run(run(running))) == [1] * 7


def test_signal_alarm_works():
    def reward(response):
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.alarm(5)
        return threading.current_thread() is threading.main_thread()

    assert values(score(reward, "a")) == [1]


@pytest.mark.parametrize("is_async", [False, True])
def test_concurrent_scores_land_on_their_own_rows(is_async):
    def plain(response):
        time.sleep(int(response) * 7 % 5 / 200)
        return int(response)

    async def waiting(response):
        await asyncio.sleep(int(response) * 7 % 5 / 200)
        return int(response)

    async def run(running):
        groups = [group(map(str, range(start, start + 8))) for start in range(0, 80, 8)]
        return await asyncio.gather(*map(running.score, groups))

    with scorer(waiting if is_async else plain, workers=2) as running:
        assert [s.value for scores in asyncio.run(run(running)) for s in scores] == list(range(80))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_relative_file_loads_after_the_directory_changes(tmp_path, monkeypatch, workers):
    (tmp_path / "mine.py").write_text("def length(response): return len(response)")
    monkeypatch.chdir(tmp_path)
    made = scorer("mine.py:length", workers=workers)
    monkeypatch.chdir(tmp_path.parent)
    with made:
        assert values(asyncio.run(made.score(group(["abc"])))) == [3]


def test_a_worker_imports_nothing_heavy():
    def reward(response):
        return sum(name in sys.modules for name in ("pydantic", "numpy", "torch", "asyncio"))

    assert values(score(reward, "a")) == [0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n1 / 0", "mine.py, line 2: ZeroDivisionError"),
        ("import os; os._exit(4)", "importing reward.function exited with status 4"),
        (
            "from baton.config import RewardConfig\nfrom baton.rewards.scorer import Scorer\n"
            "with Scorer(RewardConfig(function='exact')): pass",
            "starts training when it is imported",
        ),
    ],
)
def test_a_file_that_cannot_load_in_a_worker_fails_at_start(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(RewardError, match=message):
        score(str(tmp_path / "mine.py"), "a")


def test_a_function_that_cannot_be_sent_fails_at_start():
    lock = threading.Lock()
    with pytest.raises(RewardError, match="cannot be sent to a worker"):
        score(lambda response: lock.locked(), "a")


def test_leaving_after_an_error_ends_busy_workers():
    before = {*psutil.Process().children(), *threading.enumerate()}
    with pytest.raises(TimeoutError), scorer(misbehave, workers=2) as running:
        running.check([prompt()])
        asyncio.run(asyncio.wait_for(running.score(group(["loop"] * 4)), 0.2))
    assert {*psutil.Process().children(), *threading.enumerate()} <= before


UNGUARDED_SCRIPT = """
import asyncio, os, re, subprocess
from rewards.scoring import group, scorer

def reward(response):
    print(os.getpid(), subprocess.Popen(["sleep", "60"]).pid)
    re.match("(a+)+$", "a" * 64 + "b")

print("top level", flush=True)
try:
    with scorer(reward) as running:
        asyncio.run(running.score(group("a")))
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_unguarded_script_runs_once_and_its_workers_end_quietly_with_it(
    tmp_path, pytestconfig, ending
):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"PYTHONPATH": str(pytestconfig.rootpath / "tests")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as script:
        started = []
        try:
            assert script.stdout.readline() == "top level\n"
            started = [psutil.Process(int(pid)) for pid in script.stdout.readline().split()]
            os.killpg(script.pid, ending)  # to the whole group, as a terminal sends Ctrl-C
            assert script.communicate(timeout=20)[0] == ""
            eventually(lambda: all(has_ended(process.pid) for process in started))
        finally:
            script.kill()
            for process in started:
                if process.is_running() and not has_ended(process.pid):
                    process.kill()
