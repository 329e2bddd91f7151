"""The tensors of a model that a hand-over carries to a sampler."""

import re

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from baton.model.towers import frozen_towers, is_within


def handed_over(model: PreTrainedModel) -> dict[str, Tensor]:
    """Any adapter, the weights, and last the stored buffers, all without a frozen tower's.

    In that order, a sampler can merge the adapter into each weight as it comes, and knows at the
    buffers whether the base has been left out.
    """
    weights = list(model.named_parameters(remove_duplicate=False))
    weights.sort(key=lambda each: ".lora_" not in each[0])
    buffers = [(name, each) for name, each in model.named_buffers() if _is_stored(model, name)]
    unreached = frozen_towers(model)
    names: dict[Tensor, str] = {}  # a tied weight goes by its first name outside those
    for name, tensor in (*weights, *buffers):
        if not is_within(name, unreached):
            names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def expected_in(skeleton: PreTrainedModel, dtype: torch.dtype) -> dict[str, Tensor]:
    """`handed_over` in the dtypes that it travels in. A router's bias needs all of float32."""
    exact = getattr(skeleton, "_keep_in_fp32_modules_strict", None) or ()

    def cast(name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        if not isinstance(tensor, nn.Parameter):
            return tensor.float()
        is_exact = any(re.search(pattern, name) for pattern in exact)
        return nn.Parameter(tensor.to(torch.float32 if is_exact else dtype))

    return {name: cast(name, tensor) for name, tensor in handed_over(skeleton).items()}


def _is_stored(model: nn.Module, buffer: str) -> bool:
    path, _, name = buffer.rpartition(".")
    return name not in model.get_submodule(path)._non_persistent_buffers_set
