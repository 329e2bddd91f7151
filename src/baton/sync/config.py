"""The settings of a hand-over, and what they come to on given devices."""

import inspect
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from baton.config.callables import load_callable, split_name
from baton.device.kinds import KINDS
from baton.errors import ConfigError, suggestion
from baton.support.plugins import extra_command
from baton.sync.plan import ALIGNMENT
from baton.sync.transports import CheckpointEngine

_COLLECTIVE = "baton.sync.transports:CollectiveEngine"
_ENGINES = {
    **dict.fromkeys(("auto", "naive", *(kind.backend for kind in KINDS.values())), _COLLECTIVE),
    "nixl": "baton.sync.transports:NixlEngine",
}
_COMMON_OPTIONS = ("device", "rebuild_group", "timeout_s")
# Each bucket costs about a millisecond on a CPU, and nothing overlaps the first and the last.
_CPU_BUCKET_MB = 32
_ACCELERATOR_BUCKET_MB = 128


@dataclass(frozen=True, slots=True)
class CheckpointEngineConfig:
    """`engine_kwargs` is keyed by back end, as in `{"gloo": {"rebuild_group": True}}`."""

    backend: str = "auto"
    update_weights_bucket_megabytes: float | None = None  # None chooses by device
    engine_kwargs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        size = self.update_weights_bucket_megabytes
        if size is not None and not (isinstance(size, int | float) and 0 < size < math.inf):
            raise ConfigError(
                f"update_weights_bucket_megabytes is {size!r}. Give a number above 0."
            )
        for name in (self.backend, *self.engine_kwargs):
            if name not in _ENGINES and ":" not in str(name):
                where = "as" if name == self.backend else "as a key of engine_kwargs,"
                raise _UnknownBackend(
                    f"{name!r} is given {where} a back end, but there is none of that name."
                    f"{suggestion(str(name), _ENGINES)} Give {', '.join(_ENGINES)}, or a "
                    "CheckpointEngine as file.py:name or package.module:name."
                )


class _UnknownBackend(ConfigError, ValueError):
    """verl raises a ValueError."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TransportSettings:
    """What each member needs to build its end."""

    engine: str
    options: Mapping[str, Any]
    device: str  # the kind that holds the buffers
    bucket_bytes: int
    timeout_s: float


class SyncBackend:
    """A checked config."""

    def __init__(self, config: CheckpointEngineConfig) -> None:
        self.name = config.backend
        self._bucket_mb = config.update_weights_bucket_megabytes
        self._engine = _ENGINES.get(self.name) or _absolute(self.name)
        if self.name == "nixl" and find_spec("nixl") is None:
            raise ConfigError(
                "The sync back end nixl needs the package nixl, which is not installed. Use the "
                f"back end auto, or run: {extra_command('nixl')}"
            )
        self._options: dict[str, Any] = {}
        for name, options in config.engine_kwargs.items():
            if name == self.name or _same_collective(name, self.name):
                self._options |= options
        self._device = self._options.pop("device", "cpu" if self.name == "gloo" else None)
        self._timeout_s = self._options.pop("timeout_s", None)
        self.rebuild_group = bool(self._options.pop("rebuild_group", False))
        if self._device not in (None, *KINDS):
            raise ConfigError(
                f"engine_kwargs has device={self._device!r}. Give one of {', '.join(KINDS)}."
            )
        cls = load_engine(self._engine)
        try:
            inspect.signature(cls).bind(**self._options)
        except TypeError as error:
            raise ConfigError(
                f"engine_kwargs does not suit the back end {self.name}: {error}. Every back end "
                f"takes {', '.join(_COMMON_OPTIONS)}, and the rest goes to its constructor."
            ) from None

    def transport(self, devices: Collection[str], stall_s: float) -> TransportSettings:
        """`devices` are the members' kinds, and `stall_s` is their groups' longest deadline."""
        device = self._device or (next(iter(devices)) if len(set(devices)) == 1 else "cpu")
        size = self._bucket_mb or (_CPU_BUCKET_MB if device == "cpu" else _ACCELERATOR_BUCKET_MB)
        return TransportSettings(
            engine=self._engine,
            options=self._options,
            device=device,
            bucket_bytes=max(int(size * 2**20) // ALIGNMENT, 1) * ALIGNMENT,
            # A group can name the rank that stalls and a transport cannot, so it must be later.
            timeout_s=self._timeout_s or 2 * stall_s + 30,
        )


def load_engine(name: str) -> type[CheckpointEngine]:
    cls = load_callable(name, "The sync back end")
    if not (isinstance(cls, type) and issubclass(cls, CheckpointEngine)) or inspect.isabstract(cls):
        raise ConfigError(
            f"The sync back end is {name}, which cannot carry weights. Name a subclass of "
            "baton.sync.CheckpointEngine that defines send() and receive()."
        )
    return cls


def _same_collective(*names: str) -> bool:
    return all(name != "naive" and _ENGINES.get(name) == _COLLECTIVE for name in names)


def _absolute(name: str) -> str:
    """Workers may have another working directory."""
    where, attribute = split_name(name)
    return f"{Path(where).expanduser().resolve()}:{attribute}" if where.endswith(".py") else name
