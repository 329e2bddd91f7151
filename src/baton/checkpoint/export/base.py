"""The model that a run began with, of which an export keeps all that was not trained."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor

from baton.checkpoint.export.source import BASE, BASE_RECORD, CONFIG, Source
from baton.checkpoint.shards import DTYPES
from baton.errors import CheckpointError
from baton.model import ModelSource
from baton.model.fingerprint import fingerprint

_RECORDED_BYTES = 2**26  # of files in each checkpoint; larger ones come from the base itself
# Weights in another form would stay untrained, and some servers prefer them. Data and logs are
# no part of a model, and may be private.
_NO_PART = re.compile(
    r"(^|/)(model|adapter_model|consolidated|optimizer)([-.][^/]*)?\.safetensors$"
    r"|\.(bin|pt|pth|ckpt|gguf|ggml|onnx|onnx_data|h5|msgpack|ot|tflite|task|npz|distcp|nemo)$"
    r"|\.index\.json$|\.(parquet|arrow|jsonl|csv|log|wandb)(\.gz)?$|tfevents|(^|/)run\.json$"
)
Header = dict[str, tuple[str, list[int]]]  # for each tensor, safetensors' dtype and the shape


@dataclass(frozen=True, slots=True, kw_only=True)
class Base:
    """A checkpoint holds this much of it. docs/run-folder.md describes the fields."""

    path: str
    commit: str | None
    fingerprint: str
    stop_ids: list[int]
    tensors: dict[str, Header]  # by file
    large: list[str]
    left_out: list[str]
    files: Mapping[str, bytes]

    @classmethod
    def of(cls, model: ModelSource) -> Self:
        files, sizes = model.files, model.files.sizes()
        weights = files.weight_files(list(sizes))
        others = [name for name in sizes if name not in weights]
        # A folder goes as a whole, since the rest of it describes what is left out.
        left_out = {name.partition("/")[0] for name in others if _NO_PART.search(name)}
        kept = [name for name in others if name.partition("/")[0] not in left_out]
        small, room = [], _RECORDED_BYTES
        for name in sorted(kept, key=lambda n: ("/" in n, "token" not in n, sizes[n])):
            if (sizes[name] <= room or name == CONFIG) and not name.endswith(".safetensors"):
                small.append(name)
                room -= sizes[name]
        return cls(
            path=files.path,
            commit=files.commit,
            fingerprint=fingerprint(files.path),
            stop_ids=sorted(model.stop_ids),
            tensors={n: TensorFile(files.get(n)).header for n in weights if n[-5:] != ".json"},
            large=sorted({*kept} - {*small}),
            left_out=sorted(left_out),
            files={name: files.get(name).read_bytes() for name in sorted(small)},
        )

    @classmethod
    def recorded(cls, source: Source) -> Self | None:
        if BASE_RECORD not in source.description:
            return None
        base = cls(**json.loads(source.description[BASE_RECORD]), files=source.under(BASE))
        paths = map(PurePosixPath, (*base.tensors, *base.large))
        if outside := next((p for p in paths if p.is_absolute() or ".." in p.parts), None):
            raise CheckpointError(f"The checkpoint {source.place} names the file {outside}.")
        return base

    def description(self) -> dict[str, bytes]:
        record = asdict(replace(self, files={}))
        del record["files"]
        files = {BASE + name: data for name, data in self.files.items()}
        return files | {BASE_RECORD: json.dumps(record).encode()}


class TensorFile:
    """It stays readable when the file is removed or replaced."""

    def __init__(self, path: Path) -> None:
        self._path, self._opened = path, path.stat()
        self._file: Any = None
        self._state: dict[str, Tensor] = {}
        if path.suffix == ".safetensors":
            self._file = safe_open(path, "pt")
        else:
            self._state = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))

    @property
    def header(self) -> Header:
        slices = {name: self._file.get_slice(name) for name in self._names()}
        header = {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}
        return header | {name: (DTYPES[t.dtype], list(t.shape)) for name, t in self._state.items()}

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        then, now = self._opened, self._path.stat() if self._path.exists() else self._opened
        if now.st_ino == then.st_ino and now.st_mtime_ns != then.st_mtime_ns:
            raise OSError(f"{self._path}, of the model that the run began with, was written to")
        values = self._file.get_tensor(name) if self._file else self._state[name]
        return values.detach().to(dtype, copy=True)

    def _names(self) -> Iterable[str]:
        return self._file.keys() if self._file else ()
