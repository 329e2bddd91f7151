"""Load a part of a model's weights, without ever holding them all."""

import os
from collections.abc import Callable
from dataclasses import fields
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers import PreTrainedModel

from baton.model.loading import ModelSource, WholeSource
from baton.model.towers import is_within, towers


def load_shards(
    source: ModelSource, dtype: torch.dtype, shard: Callable[[str, Tensor], Tensor]
) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """The model in `dtype` with stand-ins for weights, and the `shard` of each weight by name.

    transformers does the reading, a tensor at a time, so every format and renaming that it knows
    works. Each weight is caught as it is set on the model, and a stand-in without memory is left.
    """
    model, shards = _load(source, dtype, shard)
    if source.is_rounded_by(dtype):
        shards.clear()
        _, shards = _load(source, torch.float32, shard)
    return model, shards


def _load(
    source: ModelSource, dtype: torch.dtype, shard: Callable[[str, Tensor], Tensor]
) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    shards: dict[Tensor, Tensor] = {}
    kept = torch.float32 if source.trains_all else dtype
    parents: dict[nn.Module, tuple[nn.Module, str]] = {}  # the model is not there to ask yet

    def note_parent(parent: nn.Module, name: str, module: nn.Module) -> None:
        parents[module] = parent, name

    def path(module: nn.Module, name: str) -> str:
        return f"{path(*parents[module])}.{name}" if module in parents else name

    def keep_shard(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        if weight in shards or not getattr(weight, "_is_hf_initialized", False):
            return None
        whole = torch.atleast_1d(weight.detach())
        # One real row stays, by which transformers sees whether two stored weights can be tied.
        row = whole[tuple(size // 2 for size in whole.shape[:-1])].clone()
        stand_in = nn.Parameter(row.expand_as(whole).view_as(weight), weight.requires_grad)
        vars(stand_in).update(vars(weight))
        kind = torch.promote_types(kept, weight.dtype)
        shards[stand_in] = shard(path(module, name), whole).to(kind, copy=True)
        return stand_in

    # transformers' threads would read all tensors ahead.
    one_by_one = patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
    hook: Any = keep_shard  # torch documents a result, but its annotation has none
    with (
        one_by_one,
        register_module_module_registration_hook(note_parent),
        register_module_parameter_registration_hook(hook),
    ):
        model = source.load(dtype, torch.device("cpu"))
    parents.pop(model, None)  # peft has made it the child of a module of its own
    for module in model.modules():  # any that the files need not hold, and transformers has made
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight not in shards:
                vars(weight)["_is_hf_initialized"] = True
                setattr(module, name, keep_shard(module, name, weight))
    parents.clear()
    return model, {name: shards[weight] for name, weight in model.named_parameters()}


def load_towers(source: ModelSource, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    """The whole class of the model, frozen, in which only the towers can run."""
    whole = _whole(source)
    paths = towers(whole.skeleton())
    model, kept = _load(whole, dtype, lambda n, w: w if is_within(n, paths) else w.new_empty(0))
    for name, weight in model.named_parameters():
        weight.data = kept.pop(name).to(device).view(weight.shape if is_within(name, paths) else 0)
    return model.eval().to(device)


def tower_parameters(source: ModelSource) -> int:
    paths = towers(skeleton := _whole(source).skeleton())
    return sum(w.numel() for name, w in skeleton.named_parameters() if is_within(name, paths))


def _whole(source: ModelSource) -> WholeSource:
    settings = source.settings.model_copy(update={"lora_rank": None, "train_tower": False})
    own: dict[str, Any] = {each.name: getattr(source, each.name) for each in fields(source)}
    own.update(settings=settings, is_frozen=True)
    return WholeSource(**own)
