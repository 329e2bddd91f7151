"""A run's export: its base's files and tensors, with trained values in the place of theirs."""

import json
import logging

import torch
from transformers import PreTrainedModel

from baton.checkpoint.export import lora, skeleton
from baton.checkpoint.export.base_files import as_json, as_trained
from baton.checkpoint.export.base_reader import BaseReader
from baton.checkpoint.export.conversion import State, as_saved, rename_as_loaded
from baton.checkpoint.export.layout import (
    Layout,
    Shards,
    chosen_dtype,
    index,
    set_dtype,
    split,
    state_of,
)
from baton.checkpoint.export.source import CONFIG, Source, Weight
from baton.config.models import ADAPTER_CONFIG
from baton.errors import CheckpointError
from baton.model.lora import linear_layers
from baton.model.names import Loaded, LoadedNames

logger = logging.getLogger(__name__)


def on_base(source: Source, reader: BaseReader, dtype_name: str | None, trust: bool) -> Layout:
    base, dtype = reader.base, chosen_dtype(source, dtype_name)
    model = skeleton.build(source, dtype, trust)
    state, loaded = state_of(model, dtype), LoadedNames(model)
    is_lora = ADAPTER_CONFIG in source.description
    stored = lora.changes(source, model) if is_lora else dict(source.weights)
    rename_as_loaded(model, state, stored)
    names = {name: loaded(name) for header in base.tensors.values() for name in header}
    model._weight_conversions = loaded.used
    saved = (_changes if is_lora else as_saved)(source, model, state, stored)
    trained = {loaded(name) or Loaded(name): (name, weight) for name, weight in saved.items()}

    config, merger = json.loads(base.files[CONFIG]), lora.Merger(source, dtype)
    usual = skeleton.DTYPES.get(config.get("dtype") or config.get("torch_dtype") or "")
    shards: Shards = {file: {} for file in base.tensors}
    placed = set()
    for file, header in base.tensors.items():
        for name in header:
            weight, key = reader.weight(file, name), names[name]
            if key in trained and (new := trained[key][1]).shape == weight.shape:
                shards[file][name] = merger.add(weight, new) if is_lora else new
                placed.add(new.read)
            elif is_lora or not key:
                is_cast = dtype_name and weight.dtype == (usual or weight.dtype)
                shards[file][name] = weight.cast(dtype) if is_cast else weight
    # The files need not hold a tied weight twice, nor one that transformers can make itself.
    if unplaced := {name: weight for name, weight in trained.values() if weight.read not in placed}:
        if is_lora:
            raise CheckpointError(
                f"The adapter in {source.place} changes {min(unplaced)}, which {base.path} does "
                "not hold in that form. Export with --adapter."
            )
        shards[max(shards)] |= unplaced
    if not all(file.endswith(".safetensors") for file in shards):
        shards = split({name: weight for each in shards.values() for name, weight in each.items()})
    if base.left_out:
        logger.info("Of the base's folder, the export leaves out %s.", ", ".join(base.left_out))
    files = as_trained(base, source.files) | index(shards)
    if dtype != usual:
        set_dtype(config, dtype)
    config.pop("transformers_weights", None)  # from_pretrained finds the usual names
    if config != json.loads(files[CONFIG]):
        files[CONFIG] = as_json(config)
    return Layout(files, shards, reader.large_files())


def _changes(
    source: Source, model: PreTrainedModel, state: State, changes: dict[str, Weight]
) -> dict[str, Weight]:
    """In the files' form. Where a file joins layers, those without an adapter add zeros."""
    wanted = {f"{name}.weight": state[f"{name}.weight"].float() for name in linear_layers(model)}
    zeros = {name: _zeros(tensor.shape) for name, tensor in wanted.items()}
    saved = as_saved(source, model, wanted, zeros | changes)
    unchanged = {weight.read for weight in zeros.values()}
    return {name: weight for name, weight in saved.items() if weight.read not in unchanged}


def _zeros(shape: torch.Size) -> Weight:
    return Weight(torch.float32, shape, lambda dtype: torch.zeros(shape, dtype=dtype, device="cpu"))
