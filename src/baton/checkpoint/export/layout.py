"""The files of an export, worked out without values: standalone, on a base, or an adapter."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from transformers import PreTrainedModel

from baton.checkpoint.export import lora, skeleton
from baton.checkpoint.export.base import BaseReader, BaseRecord, as_trained
from baton.checkpoint.export.skeleton import State, as_saved, rename_as_loaded
from baton.checkpoint.export.source import CONFIG, GENERATION, ExportSource, LazyTensor, as_json
from baton.config.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_HASH, CONFIG_CHANGES
from baton.errors import CheckpointError
from baton.model.files import LoadedName, LoadedNames
from baton.model.lora import expert_layers, is_of_experts, linear_layers, peft_names
from baton.model.towers import freeze_towers, frozen_towers, is_within

logger = logging.getLogger(__name__)

FILE_BYTES = 50 * 10**9  # as save_pretrained
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
NOTE = "UNPACKED.md"
_NOTE = """\
# These weights are not quantized

baton trained this model from {base}, whose weights are {label}. They were unpacked for training,
and have not been quantized again: the files hold them in {dtypes}, without scales, and config.json
has no quantization_config. The model card still describes the base.
"""
Shards = dict[str, dict[str, LazyTensor]]  # by file and name, each in the dtype to write


@dataclass(frozen=True, slots=True)
class ExportLayout:
    """What an export writes: small files, files of weights, and large files to copy."""

    files: dict[str, bytes]
    shards: Shards
    copies: Mapping[str, Path] = field(default_factory=dict)


def layout_of(
    source: ExportSource,
    reader: BaseReader | None,
    dtype: str | None,
    trust_remote_code: bool,
    *,
    adapter: bool = False,
) -> ExportLayout:
    """The export of `source`: on its base if there is a `reader`, or with `adapter` that alone."""
    if adapter:
        return _adapter(source, reader.base if reader else None, dtype, trust_remote_code)
    is_lora = ADAPTER_CONFIG in source.description
    if not reader and source.settings and is_lora:
        raise CheckpointError(
            f"{source.place} holds an adapter, which cannot be merged without its base. Name that "
            "with --base, or export with --adapter."
        )
    if not reader:
        return standalone(source, dtype, trust_remote_code)
    layout = _on_base(source, reader, dtype, trust_remote_code)
    if is_lora:
        inner = _adapter(source, reader.base, None, trust_remote_code)
        layout.files.update({f"adapter/{name}": data for name, data in inner.files.items()})
        layout.shards.update({f"adapter/{name}": each for name, each in inner.shards.items()})
    return layout


def standalone(
    source: ExportSource, dtype_name: str | None, trust_remote_code: bool
) -> ExportLayout:
    """The layout that `save_pretrained` would write."""
    config, dtype = skeleton.read_config(source), _chosen_dtype(source, dtype_name)
    model = skeleton.build(source, dtype, trust_remote_code)
    stored, state = lora.merged(source, model, dtype), _state_of(model, dtype)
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
    _set_dtype(config, dtype)
    shards = _split(weights)
    return ExportLayout(source.files | {CONFIG: as_json(config)} | _index(shards), shards)


def _on_base(
    source: ExportSource, reader: BaseReader, dtype_name: str | None, trust: bool
) -> ExportLayout:
    """A run's layout: its base's files and tensors, with trained values in place of theirs."""
    base, dtype = reader.base, _chosen_dtype(source, dtype_name)
    model = skeleton.build(source, dtype, trust)
    state, loaded = _state_of(model, dtype), LoadedNames(model)
    is_lora = ADAPTER_CONFIG in source.description
    stored = lora.changes(source, model) if is_lora else dict(source.weights)
    rename_as_loaded(model, state, stored)
    names = {name: loaded(name) for name in base.unpacked}
    model._weight_conversions = loaded.used
    saved = (_changes if is_lora else as_saved)(source, model, state, stored)
    trained = {loaded(name) or LoadedName(name): (name, weight) for name, weight in saved.items()}

    config, merger = json.loads(base.files[CONFIG]), lora.LoraMerger(source, dtype)
    usual = _dtype_of(config) or _dtype_of(config.get("text_config") or {})
    freeze_towers(model, trains_vision=base.trains_tower)
    shards, apart, placed = reader.weights(dtype), frozen_towers(model), set()
    # A bfloat16 run has rounded a wider tower, which only the base holds as it was.
    needs_base = _dtype_of(skeleton.read_config(source)) != torch.float32
    for weights in shards.values():
        for name, weight in list(weights.items()):
            key, is_cast = names[name], dtype_name and weight.dtype == (usual or weight.dtype)
            kept = dtype if is_cast else weight.dtype
            if key in trained and (new := trained[key][1]).shape == weight.shape:
                placed.add(new.read)
                if is_lora:
                    new = merger.add(weight, new)
                elif key and is_within(key.name, apart):
                    is_exact = weight.dtype == torch.bfloat16 or not (
                        needs_base or reader.is_at_hand
                    )
                    new = (new if is_exact else weight).cast(kept)
                elif weight.dtype == torch.float32 and dtype == usual:  # as some routers are
                    new = new.cast(torch.float32)
                weights[name] = new
            elif is_lora or not key:
                weights[name] = weight.cast(kept)
            else:
                del weights[name]
    # The files need not hold a tied weight twice, nor one that transformers can make itself.
    if unplaced := {name: weight for name, weight in trained.values() if weight.read not in placed}:
        if is_lora:
            raise CheckpointError(
                f"The adapter in {source.place} changes {min(unplaced)}, which {base.path} does "
                "not hold in that form. Export with --adapter."
            )
        shards[max(shards)] |= unplaced
    if not all(file.endswith(".safetensors") for file in shards):
        shards = _split({name: weight for each in shards.values() for name, weight in each.items()})
    if base.left_out:
        logger.info("Of the base's folder, the export leaves out %s.", ", ".join(base.left_out))
    files = as_trained(base, source.files) | _index(shards)
    if base.quantization:
        files[NOTE] = _unpacked_note(base.path, base.quantization.label, shards)
    if dtype != usual:
        _set_dtype(config, dtype)
    config.pop("transformers_weights", None)  # from_pretrained finds the usual names
    if config != json.loads(files[CONFIG]):
        files[CONFIG] = as_json(config)
    return ExportLayout(files, shards, reader.large_files())


def _unpacked_note(base: str, label: str, shards: Shards) -> bytes:
    kinds = {w.dtype for each in shards.values() for w in each.values() if len(w.shape) > 1}
    dtypes = " and ".join(sorted(str(kind).removeprefix("torch.") for kind in kinds))
    logger.info("The base's weights are %s. The export holds them unpacked, in %s.", label, dtypes)
    return _NOTE.format(base=base, label=label, dtypes=dtypes).encode()


def _adapter(
    source: ExportSource, base: BaseRecord | None, dtype_name: str | None, trust: bool
) -> ExportLayout:
    """A LoRA run's adapter for peft, and its tokenizer, whose template may not be the base's."""
    if ADAPTER_CONFIG not in source.description or source.is_critic:
        raise CheckpointError(
            f"The checkpoint {source.place} is not of a policy with model.lora_rank, so it has "
            "no adapter to write. Leave --adapter out."
        )
    config = json.loads(source.files[ADAPTER_CONFIG])
    dtype = skeleton.DTYPES[dtype_name or "float32"]
    factors = lora.peft_factors(source)
    renamed = _in_base_class(source, base, set(factors), trust) if base else {}
    layers = {*factors, *renamed.values()}
    fused, weights = peft_names(filter(is_of_experts, layers)), {}
    for layer, pair in factors.items():
        # AutoModelForCausalLM gives the language model alone. peft skips the other class's names.
        for each, part in product((layer, renamed.get(layer, layer)), pair):
            name = f"base_model.model.{fused.get(each, each)}.lora_{part}.weight"
            weights[name] = pair[part].cast(dtype)
    config["target_modules"] = sorted(layers - fused.keys())
    config["target_parameters"] = sorted(fused) or None
    of_model = (CONFIG, GENERATION, "modeling_", "configuration_")
    files = {name: data for name, data in source.files.items() if not name.startswith(of_model)}
    if base:
        config |= {"base_model_name_or_path": base.path, "revision": base.commit}
        files[BASE_HASH] = base.weights_hash.encode()
    if (recorded := BaseRecord.recorded(source)) and recorded.config_changes:
        files[CONFIG_CHANGES] = as_json(recorded.config_changes)
    return ExportLayout(files | {ADAPTER_CONFIG: as_json(config)}, {ADAPTER_WEIGHTS: weights})


def _chosen_dtype(source: ExportSource, name: str | None) -> torch.dtype:
    """An adapter's change is mostly smaller than the rounding of a 16-bit weight."""
    if not name and lora.has_factors(source):
        return torch.float32
    config = skeleton.read_config(source)
    name = name or source.dtype or config.get("dtype") or config.get("torch_dtype")
    stored = (w.dtype for w in source.weights.values() if w.dtype.is_floating_point)
    return skeleton.DTYPES.get(name or "") or next(stored, torch.float32)


def _dtype_of(config: Mapping[str, Any]) -> torch.dtype | None:
    return skeleton.DTYPES.get(config.get("dtype") or config.get("torch_dtype") or "")


def _state_of(model: PreTrainedModel, dtype: torch.dtype) -> State:
    """With the dtypes that `from_pretrained` gives: some modules stay in float32."""
    state = dict(model.state_dict())
    for pattern, kept in model._get_dtype_plan(dtype).items():
        for name in filter(re.compile(pattern.replace("*", ".*")).search, list(state)):
            state[name] = state[name].to(kept)
    return state


def _split(weights: Mapping[str, LazyTensor]) -> Shards:
    files = split_torch_state_dict_into_shards(
        {n: torch.empty(w.shape, dtype=w.dtype, device="meta") for n, w in weights.items()},
        max_shard_size=FILE_BYTES,
    ).filename_to_tensors
    return {file: {name: weights[name] for name in names} for file, names in files.items()}


def _index(shards: Shards) -> dict[str, bytes]:
    if list(shards) == [WEIGHTS]:
        return {}
    weights = [weight for each in shards.values() for weight in each.values()]
    metadata = {
        "total_parameters": sum(weight.shape.numel() for weight in weights),
        "total_size": sum(weight.shape.numel() * weight.dtype.itemsize for weight in weights),
    }
    places = {name: file for file, each in shards.items() for name in each}
    return {INDEX: as_json({"metadata": metadata, "weight_map": places})}


def _set_dtype(config: dict[str, Any], dtype: torch.dtype) -> None:
    name = str(dtype).removeprefix("torch.")
    for key in ("dtype", "torch_dtype"):
        _set_everywhere(config, key, name, may_add=key == "dtype")


def _tied(
    model: PreTrainedModel, stored: dict[str, LazyTensor], dtype: torch.dtype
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


def _changes(
    source: ExportSource, model: PreTrainedModel, state: State, changes: dict[str, LazyTensor]
) -> dict[str, LazyTensor]:
    """In the files' form. Where a file joins layers, those without an adapter add zeros."""
    wanted = {f"{name}.weight": state[f"{name}.weight"].float() for name in linear_layers(model)}
    wanted |= {name: state[name].float() for name in expert_layers(model) if name in changes}
    zeros = {name: _zeros(tensor.shape) for name, tensor in wanted.items()}
    saved = as_saved(source, model, wanted, zeros | changes)
    unchanged = {weight.read for weight in zeros.values()}
    return {name: weight for name, weight in saved.items() if weight.read not in unchanged}


def _zeros(shape: torch.Size) -> LazyTensor:
    return LazyTensor(
        torch.float32, shape, lambda dtype: torch.zeros(shape, dtype=dtype, device="cpu")
    )


def _in_base_class(
    source: ExportSource, base: BaseRecord, layers: set[str], trust: bool
) -> dict[str, str]:
    """Their names there, if baton has trained the language model within a larger class."""
    as_published = replace(source, description=base.files, weights={})
    classes = (skeleton.read_config(each).get("architectures") for each in (source, as_published))
    if (name := next(classes)) == (next(classes) or name):
        return {}
    trained, whole = (skeleton.build(each, None, trust) for each in (source, as_published))
    if not whole.can_generate():
        return {}
    ours, theirs, renamed = LoadedNames(trained), LoadedNames(whole), {}
    for stored in base.unpacked:
        if (own := ours(stored)) and (other := theirs(stored)):
            renamed[own.name.removesuffix(".weight")] = other.name.removesuffix(".weight")
    return {layer: renamed[layer] for layer in layers & renamed.keys()}
