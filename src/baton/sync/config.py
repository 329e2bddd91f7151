"""The config of a weight sync, and the transport that it comes to on given devices."""

import inspect
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from baton.device import KINDS
from baton.errors import ConfigError, suggestion
from baton.support.callables import load_callable, split_name
from baton.support.plugins import extra_command
from baton.sync.plan import ALIGNMENT
from baton.sync.transports import (
    CheckpointEngine,
    CollectiveEngine,
    NixlEngine,
    SharedEngine,
    TransportSettings,
)

_COLLECTIVES = ("auto", "naive", *(kind.backend for kind in KINDS.values()))
_ENGINES = {**dict.fromkeys(_COLLECTIVES, CollectiveEngine), "nixl": NixlEngine}
_COMMON_OPTIONS = ("device", "rebuild_group", "timeout_s")
# Each bucket costs about a millisecond on a CPU, and nothing overlaps the first and the last.
_CPU_BUCKET_MB = 32
_ACCELERATOR_BUCKET_MB = 128


@dataclass(frozen=True, slots=True)
class CheckpointEngineConfig:
    """The back end of a weight sync, and its settings.

    `engine_kwargs` is keyed by back end, as in `{"gloo": {"rebuild_group": True}}`.
    """

    backend: str = "auto"
    update_weights_bucket_megabytes: float | None = None  # None chooses by device
    engine_kwargs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    delta_megabytes: float | None = None  # of the host's, for each process; None works it out

    def __post_init__(self) -> None:
        size = self.update_weights_bucket_megabytes
        if size is not None and not (isinstance(size, int | float) and 0 < size < math.inf):
            raise ConfigError(
                f"update_weights_bucket_megabytes is {size!r}. Give a number above 0."
            )
        room = self.delta_megabytes
        if room is not None and not (type(room) in (int, float) and room >= 0):
            raise ConfigError(
                f"delta_megabytes is {room!r}. Give the MiB that a process may keep for deltas, 0 "
                "to send whole weights, or None to have it worked out."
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
    """A `ConfigError` that is also the `ValueError` which verl raises."""


class SyncBackend:
    """The back end that a config names, with its options checked."""

    def __init__(self, config: CheckpointEngineConfig) -> None:
        self.name = config.backend
        self._bucket_mb = config.update_weights_bucket_megabytes
        self.delta_bytes = config.delta_megabytes and config.delta_megabytes * 2**20
        self._engine = self.name
        if self.name not in _ENGINES and (found := split_name(self.name))[0].endswith(".py"):
            # Workers may have another working directory.
            self._engine = f"{Path(found[0]).expanduser().resolve()}:{found[1]}"
        if self.name == "nixl" and find_spec("nixl") is None:
            raise ConfigError(
                "The sync back end nixl needs the package nixl, which is not installed. Use the "
                f"back end auto, or run: {extra_command('nixl')}"
            )
        self._options: dict[str, Any] = {}
        for name, options in config.engine_kwargs.items():
            if name == self.name or {name, self.name} <= set(_COLLECTIVES) - {"naive"}:
                self._options |= options
        self._device = self._options.pop("device", "cpu" if self.name == "gloo" else None)
        self._timeout_s = self._options.pop("timeout_s", None)
        self.rebuild_group = bool(self._options.pop("rebuild_group", False))
        if self._device not in (None, *KINDS):
            raise ConfigError(
                f"engine_kwargs has device={self._device!r}. Give one of {', '.join(KINDS)}."
            )
        cls = load_engine(self._engine)
        self.takes_many_senders = issubclass(cls, SharedEngine)
        try:
            inspect.signature(cls).bind(**self._options)
        except TypeError as error:
            raise ConfigError(
                f"engine_kwargs does not suit the back end {self.name}: {error}. Every back end "
                f"takes {', '.join(_COMMON_OPTIONS)}, and the rest goes to its constructor."
            ) from None

    def transport(self, devices: Collection[str], stall_s: float) -> TransportSettings:
        """The settings for members on these kinds of device, whose groups wait up to `stall_s`."""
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
    cls = _ENGINES.get(name) or load_callable(name, "The sync back end")
    if not (isinstance(cls, type) and issubclass(cls, CheckpointEngine)) or inspect.isabstract(cls):
        raise ConfigError(
            f"The sync back end is {name}, which cannot carry weights. Name a subclass of "
            "baton.sync.CheckpointEngine that defines send() and receive()."
        )
    return cls
