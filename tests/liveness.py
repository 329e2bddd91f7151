"""Whether a process still runs. It may end, or be reaped, between any two questions about it."""

import psutil


def is_running(process):
    """`process` is a `psutil.Process` or a pid."""
    try:
        process = process if isinstance(process, psutil.Process) else psutil.Process(int(process))
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
