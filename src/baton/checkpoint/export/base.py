"""The base model that a run began with, of which an export keeps all that was not trained."""

import json
import logging
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, Self
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from baton.checkpoint.export.processor import PROCESSOR_FILES, has_other_template
from baton.checkpoint.export.source import (
    BASE,
    BASE_RECORD,
    BASE_TENSORS,
    CONFIG,
    GENERATION,
    ExportSource,
    LazyTensor,
    as_json,
)
from baton.checkpoint.format import DTYPE_OF, DTYPES
from baton.config import ModelConfig
from baton.config.models import ADAPTER_CONFIG
from baton.errors import CheckpointError, ConfigError
from baton.model import ModelSource
from baton.model.files import ModelFiles, commit_of, fingerprint, sample_hash
from baton.model.pretrained import read_tokenizer
from baton.model.quantized import Header, Packed, Quantization, header_of, without_quantization

logger = logging.getLogger(__name__)

_RECORDED_BYTES = 2**26  # of files, and of tensors, in each checkpoint
NO_BASE = "none"
_FIX = "Put it back, or name its present place with `baton export --base`."
TEMPLATE = "chat_template.jinja"
_MORE_TEMPLATES = "additional_chat_templates/"
_OF_A_TOKENIZER = re.compile(r"tokenizer|vocab|merges|special_tokens_map|added_tokens")
_HOLD_A_TEMPLATE = ("tokenizer_config.json", "chat_template.json", "processor_config.json")
# Weights in another form would stay untrained, and some servers prefer them. With these, a
# subfolder goes as a whole, since the rest of it describes them.
_OF_ANOTHER_MODEL = re.compile(
    r"\.(bin|pt|pth|ckpt|pkl|gguf|ggml|onnx|onnx_data|h5|msgpack|ot|tflite|task|npz|distcp|nemo)$"
    r"|^(model[-.]|pytorch_model|adapter_model|consolidated|optimizer)[^/]*safetensors$"
    r"|/.*\.safetensors$|\.safetensors\.|\.index\.json$|/(run|manifest)\.json$|tfevents|\.wandb$"
)
# Servers would take the export for quantized, or its reader would.
_OF_QUANTIZATION = {"hf_quant_config.json", "quantize_config.json", "params.json", "recipe.yaml"}
# These are no part of a model, and may be private.
_USERS_OWN = re.compile(
    r"\.(parquet|arrow|jsonl|csv|log|tar|zip|gz|bak|yours-\d+|pem|key)$"
    r"|(^|[/_])(token|secrets?|credentials)(\.\w+)?$"
)


class TensorFile:
    """An open file of weights, safetensors or pickled, which outlasts its removal."""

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
        return header_of(self._file)

    def read(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        now = self._path.stat() if self._path.exists() else self._seen
        if now.st_ino == self._seen.st_ino and now.st_mtime_ns != self._seen.st_mtime_ns:
            if sample_hash([self._path]) != self._hash:
                raise OSError(f"{self._path}, of the model that the run began with, has changed")
            self._seen = now
        values = self._file.get_tensor(name) if self._file else self._state[name]
        return values.detach().to(dtype or values.dtype, copy=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class BaseRecord:
    """What a checkpoint holds of its base. docs/run-folder.md describes the fields."""

    path: str
    commit: str | None
    weights_hash: str
    stop_ids: list[int]
    has_other_tokenizer: bool
    tensors: dict[str, Header]  # by file
    large: list[str]
    left_out: list[str]
    files: Mapping[str, bytes]  # config.json is the unpacked model's
    quantization: Quantization | None = None
    untrained: bytes = b""  # safetensors
    trains_tower: bool = False
    config_changes: dict[str, Any] = field(default_factory=dict)  # which config.json has

    @classmethod
    def of(
        cls,
        model: ModelSource,
        needed: Collection[str],
        is_loaded: Callable[[str], object] = lambda _: True,
    ) -> Self:
        """Record a base, with its `needed` files and the tensors that its model does not load."""
        files, sizes = model.files, model.files.sizes()
        weights = files.weight_files(sizes)
        opened = {name: TensorFile(files.get(name)) for name in weights if name[-5:] != ".json"}
        tensors = {name: file.header for name, file in opened.items()}
        others = [name for name in sizes if name not in weights]
        names = {name for header in tensors.values() for name in header}
        left = _left_out(files, [name for name in others if name not in needed], names)
        left |= _OF_QUANTIZATION & {*others} if model.packing else set()
        kept = [name for name in others if left.isdisjoint((name, name.partition("/")[0]))]
        small, room = [], _RECORDED_BYTES
        for name in sorted(kept, key=lambda n: (n not in needed, "/" in n, sizes[n])):
            if sizes[name] <= room or name == CONFIG:
                small.append(name)
                room -= sizes[name]
        unloaded = {
            part
            for name, packed in _unpacked(tensors, model.packing).items()
            if not is_loaded(name)
            for part in (packed.values, packed.scales)
        }
        rest = [(f, n, *tensors[f][n]) for f in tensors for n in tensors[f] if n in unloaded]
        size = sum(math.prod(shape) * DTYPE_OF[code].itemsize for *_, code, shape in rest)
        rest = rest if size <= _RECORDED_BYTES else []
        untrained = {name: opened[file].read(name).contiguous() for file, name, *_ in rest}
        recorded = {name: files.get(name).read_bytes() for name in sorted(small)}
        config = json.loads(model.changes.edited or recorded[CONFIG])
        if without_quantization(config) or model.changes.edited:
            recorded[CONFIG] = as_json(config)
        return cls(
            path=files.path,
            commit=files.commit,
            weights_hash=sample_hash(map(files.get, opened)),
            stop_ids=sorted(model.stop_ids),
            has_other_tokenizer=_has_other_tokenizer(model),
            tensors=tensors,
            large=sorted({*kept} - {*small}),
            left_out=sorted(left),
            files=recorded,
            quantization=model.packing,
            untrained=save(untrained) if untrained else b"",
            trains_tower=model.settings.train_tower,
            config_changes=model.changes.wanted,
        )

    @classmethod
    def recorded(cls, source: ExportSource) -> Self | None:
        if BASE_RECORD not in source.description:
            return None
        untrained = source.description.get(BASE_TENSORS, b"")
        record = json.loads(source.description[BASE_RECORD])
        if packing := record.get("quantization"):
            record["quantization"] = Quantization(**packing)
        base = cls(**record, files=source.under(BASE), untrained=untrained)
        paths = map(PurePosixPath, (*base.tensors, *base.large))
        if outside := next((p for p in paths if p.is_absolute() or ".." in p.parts), None):
            raise CheckpointError(f"The checkpoint {source.place} names the file {outside}.")
        return base

    @property
    def unpacked(self) -> dict[str, Packed]:
        """Its tensors as a model without quantization would store them."""
        return _unpacked(self.tensors, self.quantization)

    def description(self) -> dict[str, bytes]:
        record = asdict(replace(self, files={}))
        del record["files"], record["untrained"]
        for name in ("trains_tower", "config_changes"):
            if not record[name]:  # so that earlier releases still read it
                del record[name]
        files = {BASE + name: data for name, data in self.files.items()}
        files |= {BASE_TENSORS: self.untrained} if self.untrained else {}
        return files | {BASE_RECORD: json.dumps(record).encode()}


def _unpacked(tensors: Mapping[str, Header], packing: Quantization | None) -> dict[str, Packed]:
    header = {name: entry for each in tensors.values() for name, entry in each.items()}
    if packing:
        return packing.tensors(header)
    return {name: Packed(name, None, shape) for name, (_, shape) in header.items()}


def _left_out(files: ModelFiles, names: Collection[str], tensors: Collection[str]) -> set[str]:
    """Which of these files, or their top folders, an export omits. `tensors` are the model's."""

    def is_another_model(name: str) -> bool:
        if _OF_ANOTHER_MODEL.search(name):
            return True
        if not name.endswith(".safetensors"):
            return False
        try:
            return any(each in tensors for each in safe_open(files.get(name), "pt").keys())  # noqa: SIM118
        except SafetensorError:
            return True

    whole = {name.partition("/")[0] for name in names if is_another_model(name)}
    return whole | {n for n in names if _USERS_OWN.search(n) and n.partition("/")[0] not in whole}


def _has_other_tokenizer(model: ModelSource) -> bool:
    """An adapter can bring its own."""
    if not model.adapter:
        return False
    files, own = model.files, model.tokenizer
    base = read_tokenizer(files.path, model.settings.trust_remote_code, files.commit)
    return (own.get_vocab(), own.special_tokens_map) != (base.get_vocab(), base.special_tokens_map)


class BaseReader:
    """Reads from the base what a checkpoint lacks. It looks for the base only at a read."""

    def __init__(self, base: BaseRecord) -> None:
        self.base = base
        self._open: dict[str, TensorFile] = {}
        self._places = {name: file for file, header in base.tensors.items() for name in header}
        self._untrained = load(base.untrained) if base.untrained else {}

    def hold(self) -> None:
        """Open a folder's weights now, so that a run can end well without that folder."""
        for file in () if self.base.commit else self.base.tensors:
            self._file(file)

    def weights(self, dtype: torch.dtype) -> dict[str, dict[str, LazyTensor]]:
        """By file and name, unpacked. Those that need more than 16 bits for it come in `dtype`."""
        found: dict[str, dict[str, LazyTensor]] = {file: {} for file in self.base.tensors}
        for name, packed in self.base.unpacked.items():
            file = self._places[packed.values]
            stored = DTYPE_OF[self.base.tensors[file][packed.values][0]]
            if packed.scales:
                stored = dtype if packed.dtype == torch.float32 else packed.dtype
            read = partial(self._unpack, packed)
            found[file][name] = LazyTensor(stored, torch.Size(packed.shape), read)
        return {file: weights for file, weights in found.items() if weights}

    @cached_property
    def is_at_hand(self) -> bool:
        return bool(self.base.commit or self._open) or _has_weights(self.base)

    def large_files(self) -> dict[str, Path]:
        """The files too large to record. Whether they are still there shows as they are copied."""
        files = ModelFiles(self.base.path, self.base.commit)
        return {name: files.get(name) for name in self.base.large}

    @cached_property
    def files(self) -> ModelFiles:
        if not self.base.commit and not _has_weights(self.base):
            raise CheckpointError(
                f"The model that the run began with, {self.base.path}, is needed, but its weights "
                f"are gone or have changed. {_FIX} For a run without LoRA, --base {NO_BASE} gives "
                "the trained language model alone."
            )
        return ModelFiles(self.base.path, self.base.commit)

    def _file(self, file: str) -> TensorFile:
        if file not in self._open:
            try:
                self._open[file] = TensorFile(self.files.get(file))
            except SafetensorError as error:
                raise OSError(f"{file} of {self.base.path} is damaged: {error}") from error
        return self._open[file]

    def _unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        if packed.scales and self.base.quantization:
            return self.base.quantization.unpack(packed, self._read).to(dtype)
        return self._read(packed.values, dtype)

    def _read(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        if (held := self._untrained.get(name)) is not None:
            return held.to(dtype or held.dtype, copy=True)
        return self._file(self._places[name]).read(name, dtype)


def find_base(
    source: ExportSource, given: str | None, trust_remote_code: bool
) -> BaseReader | None:
    """The source's base, or None if the source is no run's policy or has to do without."""
    if given and not source.settings:
        raise CheckpointError(f"{source.place} is not of a baton run. Leave --base out.")
    if not source.settings or source.is_critic or given == NO_BASE:
        return None
    if not (base := BaseRecord.recorded(source)):
        return _unrecorded(source, given, trust_remote_code)
    if given:
        path, is_folder = base.path, Path(given).is_dir()
        place = str(Path(given).absolute()) if is_folder else given
        base = replace(base, path=place, commit=commit_of(given))
        if not _has_weights(base):
            raise CheckpointError(
                f"--base is {given}, which does not hold the weights that the run found at {path}."
            )
    return BaseReader(base)


def _unrecorded(
    source: ExportSource, given: str | None, trust_remote_code: bool
) -> BaseReader | None:
    """For a checkpoint that has the base's path and fingerprint alone."""
    path, wanted = source.settings["model.path"], source.settings["fingerprint.model"]
    try:
        if given and wanted == path:
            logger.warning("The run knew %s by name alone, so --base cannot be checked.", path)
        elif fingerprint(given or path) != wanted:
            raise ConfigError(f"The files at {given or path} are gone or have changed.")
        settings = ModelConfig(path=given or path, trust_remote_code=trust_remote_code)
        return BaseReader(BaseRecord.of(ModelSource.open(settings), source.files))
    except (ConfigError, OSError) as error:
        fix = "Add --trust-remote-code." if "trust_remote_code" in str(error) else f"{error} {_FIX}"
        text = f"The run began with the model at {path}, which cannot be read. {fix}"
        if given:
            raise CheckpointError(text) from None
        alone = "adapter" if ADAPTER_CONFIG in source.description else "trained language model"
        logger.warning("%s Without it, there is the %s alone.", text, alone)
        return None


def _has_weights(base: BaseRecord) -> bool:
    try:
        files = map(ModelFiles(base.path, base.commit).get, base.tensors)
        return sample_hash(files) == base.weights_hash
    except OSError:
        return False


def as_trained(base: BaseRecord, trained: Mapping[str, bytes]) -> dict[str, bytes]:
    """The base's files, with the settings that the run changed in its `trained` ones."""
    files = {**base.files, **{name: trained[name] for name in PROCESSOR_FILES if name in trained}}
    files[GENERATION] = _with_stop_ids(files.get(GENERATION) or trained[GENERATION], base.stop_ids)
    if base.has_other_tokenizer:
        files = {name: data for name, data in files.items() if not _OF_A_TOKENIZER.match(name)}
        files |= {name: data for name, data in trained.items() if _OF_A_TOKENIZER.match(name)}
    if TEMPLATE not in trained:
        return files
    template = trained[TEMPLATE].decode()
    if template == _template(files) and not has_other_template(files, template):
        return files
    for name in _HOLD_A_TEMPLATE:
        if "chat_template" in (settings := json.loads(files.get(name, "{}"))):
            files[name] = as_json(settings | {"chat_template": template})
    files = {name: data for name, data in files.items() if not name.startswith(_MORE_TEMPLATES)}
    return files | {n: d for n, d in trained.items() if n.startswith((TEMPLATE, _MORE_TEMPLATES))}


def _with_stop_ids(generation: bytes, stop_ids: list[int]) -> bytes:
    """Generation must end wherever training ended a reply."""
    settings = json.loads(generation)
    ids = settings.get("eos_token_id")
    ids = [ids] if isinstance(ids, int) else ids or []
    if not (missing := [each for each in stop_ids if each not in ids]):
        return generation
    settings.pop("_from_model_config", None)  # or transformers may make it anew from the config
    return as_json(settings | {"eos_token_id": ids + missing})


def _template(files: Mapping[str, bytes]) -> str | None:
    if TEMPLATE in files:
        return files[TEMPLATE].decode().replace("\r\n", "\n")
    found = json.loads(files.get("tokenizer_config.json", "{}")).get("chat_template")
    if isinstance(found, list):
        found = {each["name"]: each["template"] for each in found}
    return found.get("default") if isinstance(found, dict) else found
