"""The tensors and the config that `save_pretrained` would write, worked out without values."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from baton.checkpoint.export import lora, skeleton
from baton.checkpoint.export.conversion import State, as_saved, rename_as_loaded
from baton.checkpoint.export.source import CONFIG, Source, Weight

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Layout:
    files: Mapping[str, bytes]
    weights: Mapping[str, Weight]  # each in the dtype to write
    parameter_count: int


def plan(source: Source, dtype_name: str | None, trust_remote_code: bool) -> Layout:
    config = skeleton.read_config(source)
    name = dtype_name or source.dtype or config.get("dtype") or config.get("torch_dtype")
    dtype = skeleton.DTYPES.get(name or "") or _stored_dtype(source)
    model = skeleton.build(source, dtype, trust_remote_code)
    stored, state = lora.merged(source, model), _state(model, dtype)
    rename_as_loaded(model, state, stored)
    tied = _tied(model, stored, dtype)
    if tied is None:
        logger.warning(
            "The config in %s ties weights that differ. The export unties them.", source.place
        )
        tied = []
        _set_everywhere(config, model.config, "tie_word_embeddings", False)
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
    for key in {"dtype", "torch_dtype"} & {"dtype", *config}:
        _set_everywhere(config, model.config, key, str(dtype).removeprefix("torch."))
    text = json.dumps(config, indent=2, sort_keys=True) + "\n"
    return Layout({**source.files, CONFIG: text.encode()}, weights, model.num_parameters())


def _stored_dtype(source: Source) -> torch.dtype:
    dtypes = (weight.dtype for weight in source.weights.values())
    return next((dtype for dtype in dtypes if dtype.is_floating_point), torch.float32)


def _state(model: PreTrainedModel, dtype: torch.dtype) -> State:
    """With the dtypes that `from_pretrained` gives: some modules stay in float32."""
    state = dict(model.state_dict())
    for pattern, kept in model._get_dtype_plan(dtype).items():
        for name in filter(re.compile(pattern.replace("*", ".*")).search, list(state)):
            state[name] = state[name].to(kept)
    return state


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


def _set_everywhere(settings: dict[str, Any], config: Any, key: str, value: Any) -> None:
    """The JSON is edited, not written anew, so that the release which wrote it still reads it."""
    settings[key] = value
    for part in getattr(config, "sub_configs", ()):
        if isinstance(settings.get(part), dict) and key in settings[part]:
            _set_everywhere(settings[part], getattr(config, part), key, value)
