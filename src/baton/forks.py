"""Keep a forked copy of a process from answering in its parent's place."""

import os
import sys
from contextlib import suppress


def exit_if_forked(pid: int, error: BaseException | None = None) -> None:
    """End this process unless it is `pid`, with the status that Python would give for `error`.

    Code that forks and does not end its child returns twice, and both copies hold the pipes.
    """
    if os.getpid() == pid:
        return
    code = error.code if isinstance(error, SystemExit) else error
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))
