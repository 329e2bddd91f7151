"""Ends an engine's processes once its host or the host's parent has gone.

The host runs this file as a program. It cannot do the job itself: Ray kills a worker's children
together with the worker, and their children would stay.
"""

import os
import sys
import time
from contextlib import suppress

import psutil

GRACE_S = 5.0  # for an engine to end by itself


def end_session(session: int) -> None:
    """Kill all other processes of the session, and those that they have started outside it."""
    doomed = set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session:
                doomed.update([process, *process.children(recursive=True)])
    doomed.discard(psutil.Process())
    for process in doomed:
        with suppress(psutil.Error):
            # That one removes their shared memory and exits, once the others have gone.
            if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
    _await_end([process.pid for process in doomed])  # a successor may need their devices


def _runs(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _await_end(pids: list[int]) -> None:
    deadline = time.monotonic() + GRACE_S
    while any(map(_runs, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)


def main(host: int, parent: int) -> None:
    while _runs(host) and _runs(parent):
        time.sleep(0.2)
    _await_end([host])
    end_session(host)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
