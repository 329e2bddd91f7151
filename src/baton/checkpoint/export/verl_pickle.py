"""One rank's file of verl's, read without running code from it and without a process group.

torch's `weights_only` unpickler builds the tensors. Each class of `torch.distributed` that the
file names is replaced by a stand-in, which only keeps the state that it is given.
"""

import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, serialization

from baton.checkpoint.manifest import PIECE_BYTES
from baton.errors import CheckpointError, DamagedCheckpointError

_GETATTR = "builtins.getattr"  # how a pickle names a nested class


class StandIn:
    state: Any = None

    def __new__(cls, *_: Any) -> Self:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.state = state


class TensorStandIn(Tensor):
    """For a DTensor or a ShardedTensor. It has the whole tensor's shape, and no values."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def fields(stand_in: StandIn | TensorStandIn) -> dict[str, Any]:
    """The attributes of the pickled object, be they in its dict or in slots."""
    parts = stand_in.state if isinstance(stand_in.state, tuple) else [stand_in.state]
    return {name: value for part in parts for name, value in (part or {}).items()}


def verify(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # torch can be told to write none
                    with archive.open(entry) as file:
                        while file.read(PIECE_BYTES):
                            pass
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise DamagedCheckpointError(
            f"The checkpoint {path.parent} is damaged: {path.name} is cut short or does not match "
            f"its checksums ({error})."
        ) from None


def load(path: Path) -> Any:
    """The tensors' values stay in the file until they are used."""
    try:
        with _allowing_only([]):
            names = serialization.get_unsafe_globals_in_checkpoint(path)
        with _allowing_only([(_stand_in(name, path), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, TypeError, EOFError) as error:
        raise CheckpointError(
            f"{path} is not a state dict that can be read without running code from it. If you "
            "trust it, merge it with `python -m verl.model_merger`."
        ) from error


def _stand_in(name: str, path: Path) -> Any:
    if name == _GETATTR:
        return lambda *_: StandIn
    if not name.startswith("torch.distributed."):
        raise CheckpointError(
            f"{path} asks to run {name}, which no FSDP state dict needs, so it is not loaded. If "
            "you trust it, merge it with `python -m verl.model_merger`."
        )
    kind = name.rpartition(".")[2]
    return type(kind, (TensorStandIn if kind in ("DTensor", "ShardedTensor") else StandIn,), {})


@contextmanager
def _allowing_only(allowed: list[Any]) -> Iterator[None]:
    """torch allows its real classes once they are imported, and they would vie with stand-ins."""
    before = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        with serialization.safe_globals([*allowed, StandIn]):
            yield
    finally:
        serialization.add_safe_globals(before)
