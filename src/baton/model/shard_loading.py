"""Read one rank's share of the weights, a tensor at a time.

transformers does the reading, so every format and renaming that it knows works. Each weight is
caught as it is set on the model: its shard is kept, and a stand-in without memory takes its place.
"""

import os
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers import PreTrainedModel

from baton.model.loading import ModelSource

Shard = Callable[[str, Tensor], Tensor]  # from a weight's name and values, to the part to keep


def load_shards(
    source: ModelSource, dtype: torch.dtype, shard: Shard
) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """The model in `dtype` with stand-ins for weights, and shards of them by name."""
    model, shards = _load(source, dtype, shard)
    if source.is_rounded_by(dtype):
        shards.clear()
        _, shards = _load(source, torch.float32, shard)
    return model, shards


def _load(
    source: ModelSource, dtype: torch.dtype, shard: Shard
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
        shards[stand_in] = shard(path(module, name), whole).to(kept, copy=True)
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
