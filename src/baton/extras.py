"""The command that installs what is missing into the environment that runs this process."""

import re
import shlex
import sys
from importlib.metadata import distribution
from importlib.util import find_spec

_DISTRIBUTION = "baton-rl"


def extra_command(extra: str) -> str:
    """It names the extra's own requirements, so it holds wherever baton itself came from.

    baton is on no index. A command with its name would fetch whatever a stranger has put there.
    """
    marker = re.compile(rf"\bextra == ['\"]{extra}['\"]")
    lines = (line.partition(";") for line in distribution(_DISTRIBUTION).requires or ())
    return install_command(*(name.strip() for name, _, where in lines if marker.search(where)))


def install_command(*arguments: str) -> str:
    if find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    elif (distribution(_DISTRIBUTION).read_text("INSTALLER") or "").strip() == "uv":
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = ["pip", "--python", sys.executable, "install"]
    return shlex.join([*installer, *arguments])
