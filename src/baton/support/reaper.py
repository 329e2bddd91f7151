"""The reaper: a program that ends a process's children once that process has died.

A child cannot do this itself: it may be stuck in C code, and Ray kills a worker's children together
with the worker, which leaves their children. Each child leads a session, whose id names all that
it has started. This file is run by its path, and imports nothing of baton's.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_POLL_S = 0.2
_DYING_S = 5.0  # for killed processes to go


class Reaper:
    """Kills the watched sessions and removes `folder`, at `close` or when this process dies."""

    def __init__(self, folder: Path | None = None) -> None:
        self._process = subprocess.Popen(
            _command("watch", str(folder.absolute() if folder else "")),
            bufsize=0,
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._process.wait()  # the reaper is a fork of it, and so is no child of this process

    def watch(self, session: int, grace_s: float = 0.0) -> None:
        """Watch the process that leads `session`. It gets `grace_s` to end by itself."""
        self._tell([session, grace_s])

    def forget(self, session: int) -> None:
        self._tell([session, None])

    def close(self) -> None:
        """Reap now, and wait for that."""
        assert self._process.stdin and self._process.stdout
        with self._process.stdin, self._process.stdout as output:
            self._tell(None)  # in words, as a fork of this process may hold the pipe open
            output.read()

    def _tell(self, order: Any) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError, ValueError):  # it has been killed, or closed
            self._process.stdin.write(f"{json.dumps(order)}\n".encode())


def reaped(command: Sequence[str]) -> list[str]:
    """Wrap `command` for a library that starts it itself, in a new session.

    All that the command has started is killed once it has ended, or this process has.
    """
    return _command("run", *command)


def kill_session(session: int) -> None:
    """Kill the session's processes, and those that they have started outside it.

    Waits for them to go, since a successor may need their devices.
    """
    import psutil

    doomed: set[psutil.Process] = set()

    def sweep() -> bool:
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getsid(pid) == session and (process := psutil.Process(pid)) not in doomed:
                    doomed.update([process, *process.children(recursive=True)])
        left = [process for process in doomed if process.pid != os.getpid() and _runs(process)]
        for process in left:
            with suppress(psutil.Error):
                # That one removes their shared memory and exits, once the others have gone.
                if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
        return bool(left)

    _wait_while(sweep, time.monotonic() + _DYING_S, 0.002)


def _command(*arguments: str) -> list[str]:
    """Isolated, since a wrapped command's environment may be meant for another Python."""
    psutil = find_spec("psutil")
    assert psutil and psutil.origin
    packages = str(Path(psutil.origin).parents[1])
    return [sys.executable, "-I", "-S", __file__, packages, str(os.getpid()), *arguments]


def _find(pid: int) -> Any:
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid)
    return None


def _runs(process: Any) -> bool:
    import psutil

    with suppress(psutil.Error):
        return bool(process) and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _wait_while(condition: Callable[[], bool], deadline: float, interval_s: float) -> None:
    while condition() and time.monotonic() < deadline:
        time.sleep(interval_s)


def _watch(parent_pid: int, folder: str) -> None:
    if os.fork():
        os._exit(0)
    parent = _find(parent_pid)
    watched: dict[int, tuple[float, Any]] = {}  # by session: its grace and its leader
    orders = os.fdopen(0, "rb", buffering=0)
    while (ready := select.select([orders], [], [], _POLL_S)[0]) or _runs(parent):
        if ready:
            if not (order := json.loads(orders.readline() or "null")):
                break
            session, grace_s = order
            if grace_s is None:
                watched.pop(session, None)
            else:
                watched[session] = grace_s, _find(session)
    died = time.monotonic()
    for session, (grace_s, leader) in sorted(watched.items(), key=lambda item: item[1][0]):
        _wait_while(lambda: _runs(leader), died + grace_s, 0.01)  # noqa: B023
        if _find(session) in (None, leader):  # or else its pid has been reused
            kill_session(session)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


def _run(parent_pid: int, *command: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # the command gets it too; outlive it
    (reaper := Reaper()).watch(os.getpid())  # Ray kills this process with its worker
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"{command[0]} cannot be run: {error.strerror}")
    parent = _find(parent_pid)
    while child.poll() is None and _runs(parent):
        with suppress(subprocess.TimeoutExpired):
            child.wait(_POLL_S)
    kill_session(os.getpid())
    child.kill()  # in case that this process leads no session
    reaper.forget(os.getpid())


if __name__ == "__main__":
    packages, parent, mode, *arguments = sys.argv[1:]
    sys.path.append(packages)
    (_watch if mode == "watch" else _run)(int(parent), *arguments)
