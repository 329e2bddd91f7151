"""An environment's server that baton starts, in the environment's own Python."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from baton.errors import ConfigError
from baton.support.reaper import Reaper

SOCKET = "{socket}"  # among a command's words, the descriptor on which it is to accept connections
_BACKLOG = 4096
_SHOWN_BYTES = 2000
_GRACE_S = 5.0  # to end its containers and other processes


def find_python(given: str | None) -> Path:
    """`given` is a program or a virtual environment. Its links stay, as they say which that is."""
    path = Path(given or sys.executable).expanduser()
    if not (found := shutil.which(path / "bin/python" if path.is_dir() else path)):
        raise ConfigError(
            f"rollout.env_kwargs.python is {given}, which is no program. Name the Python that has "
            "the environment's packages, or its virtual environment. To make one, run "
            f"`python -m venv {path}`, and install them with its pip."
        )
    return Path(found).absolute()


class Server:
    """It has its socket on loopback from the start, so requests wait until it is ready or dead."""

    def __init__(
        self, python: Path, words: Sequence[str], stack: ExitStack, env: Mapping[str, str]
    ) -> None:
        self._output = stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        reaper = Reaper()
        stack.callback(reaper.close)
        path = os.pathsep.join([str(python.parent), *os.get_exec_path()])
        with socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self._process = subprocess.Popen(
                [python, *(str(listener.fileno()) if word == SOCKET else word for word in words)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[listener.fileno()],
                env={**os.environ, **env, "PATH": path},
                start_new_session=True,
            )
        reaper.watch(self._process.pid)
        stack.callback(self._end)

    def last_words(self) -> str:
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - _SHOWN_BYTES, 0))
        return self._output.read().decode(errors="replace").strip()

    def _end(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_GRACE_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait(_GRACE_S)
