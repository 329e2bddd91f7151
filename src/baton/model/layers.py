"""Find a model's repeated layers."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from baton.model.towers import is_within, trained_towers


def separate_layers(model: PreTrainedModel) -> list[Any]:
    """The layers that FSDP2 can gather one by one, as they share no weight with other parts.

    A trained tower has none, since ranks run it as often as each has images.
    """
    names = set(model._no_split_modules or ())
    layers: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        is_layer = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in names
        is_listed = path.rpartition(".")[2].isdigit()  # some models name their embedding as well
        is_layer = is_layer and not is_within(path, trained_towers(model))
        if is_layer and is_listed and not path.startswith(tuple(layers)):
            layers[f"{path}."] = module
    first = {weight: path for path, weight in model.named_parameters()}
    shared = [
        name
        for path, weight in model.named_parameters(remove_duplicate=False)
        if path != first[weight]
        for name in (path, first[weight])
    ]
    return [m for prefix, m in layers.items() if not any(p.startswith(prefix) for p in shared)]
