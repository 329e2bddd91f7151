"""Child processes and their reaper, with real processes."""

import os
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from liveness import is_running

from baton.support.process import Child, ChildLost
from baton.support.retry import wait_until

EVALUATOR = """
import os, re, subprocess, time
from baton.support.process import Parent
def start_children():
    return [subprocess.Popen(["sleep", "60"], start_new_session=new).pid for new in (False, True)]
parent = Parent()
for request in parent:
    parent.send(eval(request))
"""


def killed_after(lines):
    """Run `lines`, which set `pids`, in a parent that is then killed. Return those processes."""
    program = f"""
import os, subprocess, time
from pathlib import Path
from baton.support.process import Child
from baton.support.reaper import Reaper, reaped
EVALUATOR = ["-c", {EVALUATOR!r}]
{lines}
print(*pids, flush=True)
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        try:
            processes = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        finally:
            parent.kill()
    assert processes
    return processes


def await_end(processes):
    wait_until(lambda: not any(map(is_running, processes)), 20, "a process is left")


@pytest.fixture
def child():
    with closing(Child(["-c", EVALUATOR])) as child:
        yield child


def test_a_late_answer_is_not_taken_for_the_next(child, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(TimeoutError):
        child.call(f"open({str(pipe)!r}).read()", 0.05)
    pipe.write_text("late")
    assert child.call("1 + 1", 60) == 2


def test_death_is_noticed_while_a_fork_holds_the_pipe(child):
    with pytest.raises(ChildLost, match="exited with status 3"):
        child.call("os._exit(3) if os.fork() else time.sleep(60)", 30)


def test_a_fork_does_not_answer(child):
    assert child.call("os.waitpid(pid, 0)[1] if (pid := os.fork()) else 'fork'", 60) == 0


def test_close_ends_all_that_the_child_started(child):
    processes = [psutil.Process(pid) for pid in [child.pid, *child.call("start_children()", 60)]]
    child.close()
    assert not any(map(is_running, processes))


def test_a_child_stuck_in_c_dies_with_its_parent_whose_fork_lives_on():
    *processes, fork = killed_after("""
child = Child(EVALUATOR)
pids = [child.pid, *child.call("start_children()")]
child.send("re.match('(a*)*b', 'a' * 99)")
pids.append(os.fork() or time.sleep(60) or os._exit(0))
""")
    try:
        await_end(processes)
    finally:
        fork.kill()


def test_a_child_may_finish_within_its_grace(tmp_path):
    request = f"time.sleep(1) or os.mkdir({str(tmp_path / 'done')!r})"
    await_end(
        killed_after(f"c = Child(EVALUATOR, grace_s=30); c.send({request!r}); pids = [c.pid]")
    )
    assert (tmp_path / "done").exists()


def test_the_reaper_removes_its_folder(tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    processes = killed_after(f"""
pids = [subprocess.Popen(["sleep", "60"], start_new_session=True).pid]
(reaper := Reaper(Path({str(folder)!r}))).watch(pids[0])
""")
    await_end(processes)
    wait_until(lambda: not folder.exists(), 20, "the folder is left")


def test_a_wrapped_command_dies_with_the_parent():
    processes = killed_after("""
command = reaped(["sh", "-c", "sleep 60 & echo $$ $!; wait"])
server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
pids = [server.pid, *server.stdout.readline().split()]
""")
    await_end(processes)


def test_what_reward_workers_import_is_light():
    program = (
        "import sys, baton.support.process, baton.support.retry, baton.support.plugins\n"
        "assert not {'asyncio', 'psutil'} & set(sys.modules)"
    )
    stub = "import sys, importlib.util as u; sys.modules['baton'] = u.module_from_spec("
    subprocess.run([sys.executable, "-c", f"{stub}u.find_spec('baton'))\n{program}"], check=True)
