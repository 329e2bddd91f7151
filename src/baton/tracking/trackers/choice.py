"""From the names in `tracking.backends` to trackers."""

from importlib.util import find_spec

from baton.config import Config
from baton.config.callables import load_callable
from baton.errors import ConfigError, suggestion
from baton.support.plugins import extra_command
from baton.tracking.trackers.function import FunctionTracker
from baton.tracking.trackers.process import HostedTracker

BUILTINS = ("tensorboard", "wandb", "mlflow")
_KEY = "tracking.backends"


def check_trackers(config: Config) -> None:
    choose(config)


def choose(config: Config) -> list[HostedTracker | FunctionTracker]:
    """None of them has started."""
    trackers: list[HostedTracker | FunctionTracker] = []
    backends = config.tracking.backends
    for backend in (each for place, each in enumerate(backends) if each not in backends[:place]):
        if not isinstance(backend, str):
            trackers.append(FunctionTracker(backend))
        elif backend in BUILTINS and is_installed(backend):
            trackers.append(HostedTracker(backend))
        elif backend in BUILTINS:
            raise ConfigError(
                f"{_KEY} has {backend}, which is not installed. Take it out, or run: "
                f"{extra_command(backend)}"
            )
        elif ":" in backend:
            trackers.append(FunctionTracker(load_callable(backend, _KEY)))
        else:
            raise ConfigError(
                f"{_KEY} has {backend}, which is no tracker.{suggestion(backend, BUILTINS)} Name "
                f"{', '.join(BUILTINS)} or your own file.py:name, several as in [wandb,mlflow]."
            )
    return trackers


def is_installed(name: str) -> bool:
    spec = find_spec(name)
    return bool(spec and spec.origin)  # a folder of logs, such as ./wandb, has no origin
