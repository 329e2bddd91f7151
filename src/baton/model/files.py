"""The files of a model, in a folder or on the Hub."""

import json
import logging
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import RepoFile, hf_hub_download, is_offline_mode, list_repo_tree
from transformers.utils import cached_file

logger = logging.getLogger(__name__)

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
    path: str
    commit: str | None  # None for a folder

    def get(self, name: str) -> Path:
        if not self.commit:
            return Path(self.path, name)
        return Path(hf_hub_download(self.path, name, revision=self.commit))

    def sizes(self) -> dict[str, int]:
        """Of all files but hidden ones, by relative path. Without the Hub, of the cached ones."""
        found = self._on_hub() or _in_folder(self.get("config.json").parent)
        return {n: size for n, size in sorted(found.items()) if not any(map(_hides, n.split("/")))}

    def weight_files(self, names: Collection[str]) -> list[str]:
        """Those among `names` that from_pretrained reads, with their index first."""
        own = json.loads(self.get("config.json").read_bytes()).get("transformers_weights")
        first = next(name for name in (own, *_WEIGHTS) if name in names)
        if not first.endswith(".json"):
            return [first]
        shards = json.loads(self.get(first).read_bytes())["weight_map"].values()
        return [first, *sorted(set(shards))]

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
