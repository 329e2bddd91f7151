"""The process of a built-in tracker. It answers each line of its input with one of its own."""

import importlib
import json
import os
import sys
import threading
import time
from typing import Any

from baton.support.process import exit_if_forked
from baton.tracking.trackers.interface import Entry, RunInfo, Tracker

ORPHAN_S = 20.0  # to close the tracked run after the driver was killed


def main(name: str, driver: int) -> None:
    replies, pid = os.fdopen(os.dup(1), "w"), os.getpid()
    os.dup2(2, 1)  # the clients print
    threading.Thread(target=_end_after, args=[driver], daemon=True).start()
    tracker: Tracker | None = None
    for line in sys.stdin:
        if not line.endswith("\n"):
            break
        number, method, *arguments = json.loads(line)
        answer: tuple[str | None, Any] = None, None
        try:
            if tracker is None:
                tracker = importlib.import_module(f"{__package__}.{name}").Client()
                assert tracker is not None
                answer = None, tracker.open(RunInfo(*arguments[0]), arguments[1])
            elif method == "log":
                tracker.log(Entry(*arguments[0]))
            else:
                tracker.close(*arguments)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}", None
        exit_if_forked(pid)
        try:
            print(json.dumps([number, *answer]), file=replies, flush=True)
        except BrokenPipeError:
            break
        if method == "close":
            return
    if tracker:
        tracker.close("stopped")


def _end_after(driver: int) -> None:
    while os.getppid() == driver:
        time.sleep(0.5)
    time.sleep(ORPHAN_S)
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
