"""The first process of a pretended machine. It starts one JSON command for each line of input.

When its input closes, which also happens when pytest is killed, it ends all that it started, and
the machine's namespaces go with it.
"""

import contextlib
import ctypes
import json
import os
import subprocess
import sys

import psutil

PR_SET_CHILD_SUBREAPER = 36


def kill_descendants(process):
    """Until none is left, because a process may start another while the first are killed."""
    while alive := [child for child in process.children(recursive=True) if _is_running(child)]:
        for child in alive:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def _is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    if sys.platform == "linux":  # orphans stay descendants of this process
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    print("ready", flush=True)
    try:
        for line in sys.stdin:
            subprocess.Popen(**json.loads(line), stdin=subprocess.DEVNULL, stdout=sys.stderr)
    finally:
        kill_descendants(psutil.Process())
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
