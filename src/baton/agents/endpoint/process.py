"""Settings of this process that would keep an agent from its endpoint."""

import os
import resource
from urllib.request import getproxies_environment

HOST = "127.0.0.1"
_FILES_PER_EPISODE = 4  # both ends of a connection, and as many again for the agent's own use
_FILES_FOR_THE_REST = 512


def bypass_proxies() -> None:
    """HTTP clients send even loopback requests to a proxy, with the key and the prompt in them."""
    proxies = getproxies_environment()
    if not proxies.keys() & {"http", "all"}:
        return
    for name in ("no_proxy", "NO_PROXY"):  # clients differ in which they prefer
        listed = os.environ.get(name) or proxies.get("no", "")
        if listed != "*" and HOST not in map(str.strip, listed.split(",")):
            listed = f"{listed},{HOST}".lstrip(",")
        os.environ[name] = listed


def make_room(episodes: int) -> str | None:
    """Raise the limit on open files to suit so many episodes, or say why it stays too low."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _FILES_FOR_THE_REST + _FILES_PER_EPISODE * episodes
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return None
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError):
        return (
            "The agents' connections may exceed the hard limit on open files. Raise it "
            "(ulimit -Hn), or lower train.prompts_per_step or rollout.group_size."
        )
    return None
