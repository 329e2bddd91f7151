"""A model's files, in a folder or on the Hub: their list, their hash, and their tensors' names."""

import json
import logging
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import RepoFile, hf_hub_download, is_offline_mode, list_repo_tree
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import cached_file
from xxhash import xxh3_64

from baton.config.models import ADAPTER_WEIGHTS, read_adapter
from baton.model.quantized import header_of

logger = logging.getLogger(__name__)

_SAMPLES, _SAMPLE_BYTES = 16, 2**16
# In the order in which from_pretrained looks for them.
_WEIGHTS = [
    name + index
    for name in ("model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]


def commit_of(path: str, revision: str | None = None) -> str | None:
    """The Hub's commit that the name stands for now. A folder has none."""
    if Path(path).is_dir():
        return None
    return Path(str(cached_file(path, "config.json", revision=revision))).parent.name


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """The files of a model's folder, or of one commit on the Hub."""

    path: str
    commit: str | None  # None for a folder

    def get(self, name: str) -> Path:
        if not self.commit:
            return Path(self.path, name)
        return Path(hf_hub_download(self.path, name, revision=self.commit))

    def sizes(self) -> dict[str, int]:
        """The size of each file that is not hidden, by relative path. Offline, of cached ones."""
        found = self._on_hub() or _in_folder(self.get("config.json").parent)
        return {n: size for n, size in sorted(found.items()) if not any(map(_hides, n.split("/")))}

    def weight_files(self, names: Collection[str]) -> list[str]:
        """The files among `names` that from_pretrained reads, with their index first."""
        own = json.loads(self.get("config.json").read_bytes()).get("transformers_weights")
        first = next(name for name in (own, *_WEIGHTS) if name in names)
        if not first.endswith(".json"):
            return [first]
        shards = json.loads(self.get(first).read_bytes())["weight_map"].values()
        return [first, *sorted(set(shards))]

    def safetensors(self) -> list[Path]:
        """The files of weights, if they are in that format."""
        return [self.get(n) for n in self.weight_files(self.sizes()) if n.endswith(".safetensors")]

    def tensor_names(self) -> Collection[str]:
        """As stored, where no weights have to be downloaded for that."""
        names = self.sizes()
        if (index := "model.safetensors.index.json") in names:
            return list(json.loads(self.get(index).read_bytes())["weight_map"])
        if self.commit or "model.safetensors" not in names:
            return []
        with safe_open(self.get("model.safetensors"), "pt") as file:
            return list(file.keys())

    def _on_hub(self) -> dict[str, int]:
        if not self.commit or is_offline_mode():
            return {}
        try:
            tree = list_repo_tree(self.path, revision=self.commit, recursive=True)
            return {each.path: each.size for each in tree if isinstance(each, RepoFile)}
        except Exception as error:  # the Hub's client has error types of its own
            text = "Cannot list %s on the Hub, so an export gets only its cached files. %s"
            logger.warning(text, self.path, error)
            return {}


def _in_folder(folder: Path) -> dict[str, int]:
    sizes = {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        above = {each.resolve() for each in (Path(parent), *Path(parent).parents)}
        folders[:] = [n for n in folders if not (_hides(n) or Path(parent, n).resolve() in above)]
        for path in (Path(parent, name) for name in names):
            if path.is_file() and os.access(path, os.R_OK):
                sizes[path.relative_to(folder).as_posix()] = path.stat().st_size
    return sizes


def _hides(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"


def fingerprint(path: str) -> str:
    """A Hub model's name, or a hash of a folder's config and weights, so that it may move."""
    folder = Path(path)
    if not folder.is_dir():
        return path
    if adapter := read_adapter("model.path", path):
        return f"{sample_hash([folder / ADAPTER_WEIGHTS])} on {fingerprint(adapter.base)}"
    weights = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    return sample_hash([folder / "config.json", *weights])


def sample_hash(files: Iterable[Path]) -> str:
    digest = xxh3_64()
    for name in files:
        size = name.stat().st_size
        with name.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


class LoadedName(NamedTuple):
    """A stored tensor's place in the model, which is equal for two names of one tensor."""

    name: str  # in the model's state dict
    part: tuple[str, ...] = ()  # which of its inputs, where a conversion makes it, as of experts


class LoadedNames:
    """Maps the names in a model's files to those in the model, as `from_pretrained` does."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._all = get_model_conversion_mapping(model)
        self._renamings = [each for each in self._all if isinstance(each, WeightRenaming)]
        self._converters = [each for each in self._all if isinstance(each, WeightConverter)]
        self._state, self._prefix = model.state_dict(), model.base_model_prefix

    def __call__(self, stored: str) -> LoadedName | None:
        """None, if the model has no place for it."""
        name, pattern = rename_source_key(
            stored, self._renamings, self._converters, self._prefix, self._state
        )
        if name in self._state:
            return LoadedName(name, (pattern, *re.findall(r"\.\d+\.", stored)) if pattern else ())
        return LoadedName(stored) if stored in self._state else None

    @property
    def used(self) -> list[WeightRenaming | WeightConverter]:
        """The conversions that the names so far needed."""
        return [each for each in self._all if each.was_used()]


def float32_weights(files: ModelFiles, model: PreTrainedModel) -> dict[str, Tensor]:
    """The few that 16-bit files hold in float32, such as routers, by their names in `model`."""
    loaded, known, found = LoadedNames(model), dict(model.named_parameters()), {}
    for path in files.safetensors():
        file: Any = safe_open(path, "pt")
        for stored, (code, _) in header_of(file).items():
            place = loaded(stored) if code == "F32" else None
            if place and not place.part and place.name in known and known[place.name].requires_grad:
                found[place.name] = file.get_tensor(stored)
    return found
