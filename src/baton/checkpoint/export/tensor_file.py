"""One file of a model's weights, in either of transformers' formats."""

from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor

from baton.checkpoint.shards import DTYPES
from baton.model.fingerprint import sample_hash

Header = dict[str, tuple[str, list[int]]]  # for each tensor, safetensors' dtype and the shape


class TensorFile:
    """It stays readable when the file is removed or replaced."""

    def __init__(self, path: Path) -> None:
        self._path, self._seen, self._hash = path, path.stat(), sample_hash([path])
        self._file: Any = None
        self._state: dict[str, Tensor] = {}
        if path.suffix == ".safetensors":
            self._file = safe_open(path, "pt")
        else:
            state = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
            self._state = {name: t for name, t in state.items() if isinstance(t, Tensor)}

    @property
    def header(self) -> Header:
        if not self._file:
            return {name: (DTYPES[t.dtype], list(t.shape)) for name, t in self._state.items()}
        slices = {name: self._file.get_slice(name) for name in self._file.keys()}  # noqa: SIM118
        return {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}

    def read(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        now = self._path.stat() if self._path.exists() else self._seen
        if now.st_ino == self._seen.st_ino and now.st_mtime_ns != self._seen.st_mtime_ns:
            if sample_hash([self._path]) != self._hash:
                raise OSError(f"{self._path}, of the model that the run began with, has changed")
            self._seen = now
        values = self._file.get_tensor(name) if self._file else self._state[name]
        return values.detach().to(dtype or values.dtype, copy=True)
