"""The model that a run began with, of which an export keeps all that was not trained."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import PurePosixPath
from typing import Self

from safetensors.torch import save
from transformers import AutoTokenizer

from baton.checkpoint.export.base_folder import left_out
from baton.checkpoint.export.source import BASE, BASE_RECORD, BASE_TENSORS, CONFIG, Source
from baton.checkpoint.export.tensor_file import Header, TensorFile
from baton.checkpoint.shards import DTYPE_OF
from baton.errors import CheckpointError
from baton.model import ModelSource
from baton.model.fingerprint import sample_hash

_RECORDED_BYTES = 2**26  # of files, and of tensors, in each checkpoint


@dataclass(frozen=True, slots=True, kw_only=True)
class Base:
    """A checkpoint holds this much of it. docs/run-folder.md describes the fields."""

    path: str
    commit: str | None
    weights_hash: str
    stop_ids: list[int]
    has_other_tokenizer: bool
    tensors: dict[str, Header]  # by file
    large: list[str]
    left_out: list[str]
    files: Mapping[str, bytes]
    untrained: bytes = b""  # safetensors

    @classmethod
    def of(
        cls,
        model: ModelSource,
        needed: Collection[str],
        is_loaded: Callable[[str], object] = lambda _: True,
    ) -> Self:
        """Files that are `needed` are always kept. Tensors that are not loaded are recorded."""
        files, sizes = model.files, model.files.sizes()
        weights = files.weight_files(sizes)
        opened = {name: TensorFile(files.get(name)) for name in weights if name[-5:] != ".json"}
        tensors = {name: file.header for name, file in opened.items()}
        others = [name for name in sizes if name not in weights]
        names = {name for header in tensors.values() for name in header}
        left = left_out(files, [name for name in others if name not in needed], names)
        kept = [name for name in others if left.isdisjoint((name, name.partition("/")[0]))]
        small, room = [], _RECORDED_BYTES
        for name in sorted(kept, key=lambda n: (n not in needed, "/" in n, sizes[n])):
            if sizes[name] <= room or name == CONFIG:
                small.append(name)
                room -= sizes[name]
        rest = [(f, n, *tensors[f][n]) for f in tensors for n in tensors[f] if not is_loaded(n)]
        size = sum(math.prod(shape) * DTYPE_OF[code].itemsize for *_, code, shape in rest)
        rest = rest if size <= _RECORDED_BYTES else []
        return cls(
            path=files.path,
            commit=files.commit,
            weights_hash=sample_hash(map(files.get, opened)),
            stop_ids=sorted(model.stop_ids),
            has_other_tokenizer=_has_other_tokenizer(model),
            tensors=tensors,
            large=sorted({*kept} - {*small}),
            left_out=sorted(left),
            files={name: files.get(name).read_bytes() for name in sorted(small)},
            untrained=save({n: opened[f].read(n).contiguous() for f, n, *_ in rest})
            if rest
            else b"",
        )

    @classmethod
    def recorded(cls, source: Source) -> Self | None:
        if BASE_RECORD not in source.description:
            return None
        untrained = source.description.get(BASE_TENSORS, b"")
        record = json.loads(source.description[BASE_RECORD])
        base = cls(**record, files=source.under(BASE), untrained=untrained)
        paths = map(PurePosixPath, (*base.tensors, *base.large))
        if outside := next((p for p in paths if p.is_absolute() or ".." in p.parts), None):
            raise CheckpointError(f"The checkpoint {source.place} names the file {outside}.")
        return base

    def description(self) -> dict[str, bytes]:
        record = asdict(replace(self, files={}))
        del record["files"], record["untrained"]
        files = {BASE + name: data for name, data in self.files.items()}
        files |= {BASE_TENSORS: self.untrained} if self.untrained else {}
        return files | {BASE_RECORD: json.dumps(record).encode()}


def _has_other_tokenizer(model: ModelSource) -> bool:
    """An adapter can bring its own."""
    if not model.adapter:
        return False
    trust, own = model.settings.trust_remote_code, model.tokenizer
    base = AutoTokenizer.from_pretrained(
        model.files.path, revision=model.files.commit, trust_remote_code=trust
    )
    return (own.get_vocab(), own.special_tokens_map) != (base.get_vocab(), base.special_tokens_map)
