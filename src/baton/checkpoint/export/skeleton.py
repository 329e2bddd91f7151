"""The model on the meta device, which converts its weights between memory and files.

transformers 5 renames some as it loads them and fuses a layer's experts, and undoes both as it
saves. transformers 4 did less of that, so what verl saved with it may be in the files' form.
"""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from baton.checkpoint.export.source import CONFIG, ExportSource, LazyTensor
from baton.errors import CheckpointError
from baton.model.loading import critic_class

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")}
_VALUE_HEAD = re.compile(r"(base_model\.model\.)?score\.")
_LAYER = re.compile(r".*?\.\d+\.|")
State = dict[str, Tensor]  # on the meta device


def read_config(source: ExportSource) -> dict[str, Any]:
    """The source's config.json. A damaged or quantized one is refused."""
    try:
        config = dict(json.loads(source.files[CONFIG]))
    except (ValueError, TypeError) as error:
        raise CheckpointError(
            f"The {CONFIG} of {source.place} is damaged: {error}. Replace it with that of the "
            "model that the run began with."
        ) from None
    if config.get("quantization_config"):
        raise CheckpointError(
            f"The model in {source.place} is quantized, and baton exports only unquantized ones. "
            "Load the checkpoint into the model, and call its save_pretrained."
        )
    return config


def build(
    source: ExportSource, dtype: torch.dtype | None, trust_remote_code: bool
) -> PreTrainedModel:
    """The source's model, without memory behind it."""
    with tempfile.TemporaryDirectory(prefix="baton-export-") as temporary:
        folder = Path(temporary, "baton_export")  # transformers caches code under this name
        for name, data in source.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        try:
            with torch.random.fork_rng(devices=[]):  # a run that saves must draw the same numbers
                kind, config = _class_and_config(source, folder, trust_remote_code)
                with torch.device("meta"):
                    return kind._from_config(config, dtype=dtype, attn_implementation="eager")
        except CheckpointError:
            raise
        except Exception as error:  # each model checks its config in its own way
            cause = " ".join(str(error).split())[:600]
            raise CheckpointError(
                f"Cannot build the model of {source.place}. Check its {CONFIG}, and that "
                f"transformers {transformers.__version__} can load the model.\n"
                f"{type(error).__name__}: {cause}"
            ) from error


def _class_and_config(source: ExportSource, folder: Path, trust: bool) -> tuple[Any, Any]:
    settings = read_config(source)
    if source.is_critic:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return critic_class(config), config
    name = (settings.get("architectures") or [""])[0].removeprefix("FSDP")
    references = [ref for ref in settings.get("auto_map", {}).values() if isinstance(ref, str)]
    own_code = next((ref for ref in references if ref.endswith(f".{name}")), None)
    if own_code and trust:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
        return get_class_from_dynamic_module(own_code, folder), config
    # A critic of verl's keeps the config of the language model that it was made from.
    if any(map(_VALUE_HEAD.match, source.weights)):
        has_bias = any(_VALUE_HEAD.match(n) and n.endswith(".bias") for n in source.weights)
        name = name.replace(
            "ForCausalLM", f"For{'Token' if has_bias else 'Sequence'}Classification"
        )
    kind = getattr(transformers, name, None)
    if kind is None and trust:  # a class of the caller's own
        kind = next((c for c in _subclasses(PreTrainedModel) if c.__name__ == name), None)
    if kind is not None:
        return kind, kind.config_class.from_pretrained(folder)
    if references and not trust:
        raise CheckpointError(
            f"The model in {source.place} comes with code of its own. If you trust it, add "
            "--trust-remote-code, or for `baton eval` model.trust_remote_code=true."
        )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    return AutoModelForCausalLM._model_mapping[type(config)], config


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in reversed(kind.__subclasses__()):
        yield subclass
        yield from _subclasses(subclass)


def rename_as_loaded(model: PreTrainedModel, state: State, stored: dict[str, LazyTensor]) -> None:
    """Rename in `stored` as `from_pretrained` would, and note the prefixes to put back."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    for name in [name for name in stored if name not in state]:
        new, _ = rename_source_key(name, renamings, [])
        if new in state and new not in stored:
            stored[new] = stored.pop(name)
    model._weight_conversions = [
        each for each in conversions if each.was_used() or not isinstance(each, PrefixChange)
    ] or None


def as_saved(
    source: ExportSource, model: PreTrainedModel, state: State, stored: dict[str, LazyTensor]
) -> dict[str, LazyTensor]:
    """The weights as the model's files hold them. Those that it uses leave `stored`."""
    whole = revert_weight_conversion(model, dict(state))
    unchanged = {id(tensor): name for name, tensor in whole.items()}
    layers: dict[str, State] = defaultdict(dict)
    inputs: dict[str, dict[str, LazyTensor]] = {}
    weights = {}

    def take(wanted: State) -> dict[str, LazyTensor] | None:
        if all(name in stored and stored[name].shape == t.shape for name, t in wanted.items()):
            return {name: stored.pop(name).cast(t.dtype) for name, t in wanted.items()}
        return None

    @lru_cache(maxsize=1)  # a layer's tensors are written one after another
    def convert(layer: str) -> dict[str, Tensor]:
        values = {name: weight.read(weight.dtype) for name, weight in inputs[layer].items()}
        return revert_weight_conversion(model, values)

    def converted(layer: str, name: str, dtype: torch.dtype) -> Tensor:
        return convert(layer)[name].to(dtype)

    for name, tensor in state.items():
        if id(tensor) not in unchanged:
            layers[_LAYER.findall(name)[0]][name] = tensor
        elif found := take({name: tensor}):
            weights[unchanged[id(tensor)]] = found[name]
        else:
            raise _mismatch(source, model, stored, {name: tensor})
    for layer, wanted in layers.items():
        outputs = revert_weight_conversion(model, dict(wanted))
        if found := take(wanted):
            inputs[layer] = found
            for name, t in outputs.items():
                weights[name] = LazyTensor(t.dtype, t.shape, partial(converted, layer, name))
        elif found := take(outputs):
            weights |= found
        else:
            raise _mismatch(source, model, stored, wanted)
    return {name: weights[name] for name in whole}


def _mismatch(
    source: ExportSource, model: PreTrainedModel, stored: dict[str, LazyTensor], wanted: State
) -> CheckpointError:
    found = {name: f"of shape {list(stored[name].shape)}" for name in wanted if name in stored}
    needed = {name: f"of shape {list(tensor.shape)}" for name, tensor in wanted.items()}
    name = next(name for name in wanted if found.get(name) != needed[name])
    return CheckpointError(
        f"The weights in {source.place} are not those of the {type(model).__name__} that its "
        f"{CONFIG} describes: {name} is {found.get(name, 'absent')}, and must be {needed[name]}. "
        "Save the transformers model itself, not a wrapper, with its own config."
    )
