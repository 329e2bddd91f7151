"""Between a model's weights in memory and in its files.

transformers 5 renames some as it loads them and fuses a layer's experts, and undoes both as it
saves. transformers 4 did less of that, so what verl saved with it may be in the files' form.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from baton.checkpoint.export.source import CONFIG, Source, Weight
from baton.errors import CheckpointError

_LAYER = re.compile(r".*?\.\d+\.|")
State = dict[str, Tensor]  # on the meta device


def rename_as_loaded(model: PreTrainedModel, state: State, stored: dict[str, Weight]) -> None:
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
    source: Source, model: PreTrainedModel, state: State, stored: dict[str, Weight]
) -> dict[str, Weight]:
    """The weights as the model's files hold them. Those that it uses leave `stored`."""
    whole = revert_weight_conversion(model, dict(state))
    unchanged = {id(tensor): name for name, tensor in whole.items()}
    layers: dict[str, State] = defaultdict(dict)
    inputs: dict[str, dict[str, Weight]] = {}
    weights = {}

    def take(wanted: State) -> dict[str, Weight] | None:
        if all(name in stored and stored[name].shape == t.shape for name, t in wanted.items()):
            return {name: stored.pop(name).cast(t.dtype) for name, t in wanted.items()}
        return None

    @lru_cache(maxsize=1)  # a layer's tensors are written one after another
    def convert(layer: str) -> dict[str, Tensor]:
        values = {name: weight.read(weight.dtype) for name, weight in inputs[layer].items()}
        return revert_weight_conversion(model, values)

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
                weights[name] = Weight(t.dtype, t.shape, partial(_pick, convert, layer, name))
        elif found := take(outputs):
            weights |= found
        else:
            raise _mismatch(source, model, stored, wanted)
    return {name: weights[name] for name in whole}


def _pick(convert: Callable[[str], State], layer: str, name: str, dtype: torch.dtype) -> Tensor:
    return convert(layer)[name].to(dtype)


def _mismatch(
    source: Source, model: PreTrainedModel, stored: dict[str, Weight], wanted: State
) -> CheckpointError:
    found = {name: f"of shape {list(stored[name].shape)}" for name in wanted if name in stored}
    needed = {name: f"of shape {list(tensor.shape)}" for name, tensor in wanted.items()}
    name = next(name for name in wanted if found.get(name) != needed[name])
    return CheckpointError(
        f"The weights in {source.place} are not those of the {type(model).__name__} that its "
        f"{CONFIG} describes: {name} is {found.get(name, 'absent')}, and must be {needed[name]}. "
        "Save the transformers model itself, not a wrapper, with its own config."
    )
