"""Read one rank's share of the weights, a tensor at a time.

transformers does the reading, so every format and renaming that it knows works. Each weight is
caught as it is set on the model: its shard is kept, and a stand-in without memory takes its place.
"""

import os
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from baton.model.loading import ModelSource


def load_shards(
    source: ModelSource, dtype: torch.dtype, index: int, count: int
) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """The model in `dtype` with stand-ins for weights, and float32 shards of them by name."""
    model, shards = _load(source, dtype, index, count)
    if source.is_rounded_by(dtype):
        shards.clear()
        _, shards = _load(source, torch.float32, index, count)
    return model, shards


def _load(
    source: ModelSource, dtype: torch.dtype, index: int, count: int
) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    shards: dict[Tensor, Tensor] = {}

    def keep_shard(_: nn.Module, __: str, weight: nn.Parameter) -> nn.Parameter | None:
        if weight in shards or not getattr(weight, "_is_hf_initialized", False):
            return None
        whole = torch.atleast_1d(weight.detach())
        rows = -(-len(whole) // count)  # as FSDP2 cuts it: the last shards may be short or empty
        # One real row stays, by which transformers sees whether two stored weights can be tied.
        row = whole[tuple(size // 2 for size in whole.shape[:-1])].clone()
        stand_in = nn.Parameter(row.expand_as(whole).view_as(weight), weight.requires_grad)
        vars(stand_in).update(vars(weight))
        shards[stand_in] = whole[index * rows :][:rows].to(torch.float32, copy=True)
        return stand_in

    # transformers' threads would read all tensors ahead.
    one_by_one = patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
    hook: Any = keep_shard  # torch documents a result, but its annotation has none
    with one_by_one, register_module_parameter_registration_hook(hook):
        model = source.load(dtype, torch.device("cpu"))
    for module in model.modules():  # any that the files need not hold, and transformers has made
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight not in shards:
                vars(weight)["_is_hf_initialized"] = True
                setattr(module, name, keep_shard(module, name, weight))
    return model, {name: shards[weight] for name, weight in model.named_parameters()}
