"""The files of an export, worked out without values."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from transformers import PreTrainedModel

from baton.checkpoint.export import lora, skeleton
from baton.checkpoint.export.base_files import as_json
from baton.checkpoint.export.conversion import State, as_saved, rename_as_loaded
from baton.checkpoint.export.source import CONFIG, Source, Weight

logger = logging.getLogger(__name__)

FILE_BYTES = 50 * 10**9  # as save_pretrained
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
Shards = dict[str, dict[str, Weight]]  # by file and name, each in the dtype to write


@dataclass(frozen=True, slots=True)
class Layout:
    files: Mapping[str, bytes]
    shards: Shards
    copies: Mapping[str, Path] = field(default_factory=dict)

    def with_folder(self, name: str, inner: "Layout") -> "Layout":
        files = {f"{name}/{file}": data for file, data in inner.files.items()}
        shards = {f"{name}/{file}": weights for file, weights in inner.shards.items()}
        return Layout({**self.files, **files}, self.shards | shards, self.copies)


def standalone(source: Source, dtype_name: str | None, trust_remote_code: bool) -> Layout:
    """What `save_pretrained` would write."""
    config, dtype = skeleton.read_config(source), chosen_dtype(source, dtype_name)
    model = skeleton.build(source, dtype, trust_remote_code)
    stored, state = lora.merged(source, model, dtype), state_of(model, dtype)
    rename_as_loaded(model, state, stored)
    tied = _tied(model, stored, dtype)
    if tied is None:
        logger.warning(
            "The config in %s ties weights that differ. The export unties them.", source.place
        )
        tied = []
        _set_everywhere(config, "tie_word_embeddings", False)
    for name in [*tied, *(model._keys_to_ignore_on_save or ())]:
        state.pop(name, None)
        stored.pop(name, None)
    weights = as_saved(source, model, state, stored)
    if stored:
        logger.warning(
            "%s has no place for %d of the stored tensors, such as %s. They are written too, and "
            "from_pretrained will ignore them.",
            *(type(model).__name__, len(stored), min(stored)),
        )
    for name, weight in stored.items():
        weights.setdefault(name, weight.cast(dtype))
    config["architectures"] = [type(model).__name__]
    set_dtype(config, dtype)
    shards = split(weights)
    return Layout(source.files | {CONFIG: as_json(config)} | index(shards), shards)


def chosen_dtype(source: Source, name: str | None) -> torch.dtype:
    """An adapter's change is mostly smaller than the rounding of a 16-bit weight."""
    if not name and lora.has_factors(source):
        return torch.float32
    config = skeleton.read_config(source)
    name = name or source.dtype or config.get("dtype") or config.get("torch_dtype")
    stored = (w.dtype for w in source.weights.values() if w.dtype.is_floating_point)
    return skeleton.DTYPES.get(name or "") or next(stored, torch.float32)


def state_of(model: PreTrainedModel, dtype: torch.dtype) -> State:
    """With the dtypes that `from_pretrained` gives: some modules stay in float32."""
    state = dict(model.state_dict())
    for pattern, kept in model._get_dtype_plan(dtype).items():
        for name in filter(re.compile(pattern.replace("*", ".*")).search, list(state)):
            state[name] = state[name].to(kept)
    return state


def split(weights: Mapping[str, Weight]) -> Shards:
    files = split_torch_state_dict_into_shards(
        {n: torch.empty(w.shape, dtype=w.dtype, device="meta") for n, w in weights.items()},
        max_shard_size=FILE_BYTES,
    ).filename_to_tensors
    return {file: {name: weights[name] for name in names} for file, names in files.items()}


def index(shards: Shards) -> dict[str, bytes]:
    if list(shards) == [WEIGHTS]:
        return {}
    weights = [weight for each in shards.values() for weight in each.values()]
    metadata = {
        "total_parameters": sum(weight.shape.numel() for weight in weights),
        "total_size": sum(weight.shape.numel() * weight.dtype.itemsize for weight in weights),
    }
    places = {name: file for file, each in shards.items() for name in each}
    return {INDEX: as_json({"metadata": metadata, "weight_map": places})}


def set_dtype(config: dict[str, Any], dtype: torch.dtype) -> None:
    name = str(dtype).removeprefix("torch.")
    for key in ("dtype", "torch_dtype"):
        _set_everywhere(config, key, name, may_add=key == "dtype")


def _tied(
    model: PreTrainedModel, stored: dict[str, Weight], dtype: torch.dtype
) -> list[str] | None:
    """The names that `from_pretrained` fills from others. None, if that would lose values."""
    for name, origin in model.all_tied_weights_keys.items():
        if name in stored:
            first, second = stored[name], stored.setdefault(origin, stored[name])
            if first is not second and not first.read(dtype).equal(second.read(dtype)):
                return None
    return list(model.all_tied_weights_keys)


def _set_everywhere(settings: dict[str, Any], key: str, value: Any, may_add: bool = True) -> None:
    """The JSON is edited, not written anew, so that the release which wrote it still reads it."""
    if may_add or key in settings:
        settings[key] = value
    for name, part in settings.items():
        if name.endswith("config") and isinstance(part, dict):
            _set_everywhere(part, key, value, may_add=False)
