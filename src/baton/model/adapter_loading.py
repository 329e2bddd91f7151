"""Give a model an adapter that was trained before."""

import re

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

from baton.config.models import ADAPTER_WEIGHTS, BASE_HASH, Adapter
from baton.errors import ConfigError
from baton.model import lora
from baton.model.files import ModelFiles
from baton.model.fingerprint import sample_hash
from baton.model.names import LoadedNames

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
Factors = dict[str, dict[str, torch.Tensor]]  # A and B, by the layer's name


def check_base(adapter: Adapter, files: ModelFiles, key: str) -> None:
    """A folder may have been written over since the adapter was trained on it."""
    if files.commit or not (record := adapter.folder / BASE_HASH).exists():
        return
    weights = [name for name in files.weight_files(files.sizes()) if not name.endswith(".json")]
    if sample_hash(map(files.get, weights)) != record.read_text():
        raise ConfigError(
            f"{key} is {adapter.folder}, an adapter that was trained on other weights than "
            f"{adapter.base} holds now. Put those back, or name the merged model. To use it on "
            f"these all the same, delete {record}."
        )


def read_factors(model: PreTrainedModel, adapter: Adapter, key: str) -> Factors:
    """`model` has no adapter yet, and may be a skeleton."""
    loaded, linear = LoadedNames(model), lora.linear_layers(model)
    factors: Factors = {}

    def unfit(cause: str) -> ConfigError:
        return ConfigError(
            f"{key} is {adapter.folder}, an adapter that does not fit {adapter.base}: {cause}. "
            "If that is its base, name a model that it is merged into."
        )

    for name, values in load_file(adapter.folder / ADAPTER_WEIGHTS).items():
        match = _FACTOR.fullmatch(name)
        weight = loaded(f"{match[1]}.weight") if match else None
        layer = weight.name.removesuffix(".weight") if weight and not weight.part else None
        if not match or not layer or layer not in linear:
            raise unfit(f"{name} is of no linear layer of the language model")
        factors.setdefault(layer, {})[match[2]] = values
    for layer, pair in factors.items():
        rows, columns = lora.shape_of(linear[layer])
        shapes = {part: tuple(values.shape) for part, values in pair.items()}
        if shapes != {"A": (adapter.rank, columns), "B": (rows, adapter.rank)}:
            raise unfit(f"{layer} has {rows} x {columns} weights, and factors of {shapes}")
    if not factors:
        raise unfit("it holds no weights")
    return factors


@torch.no_grad()
def load_adapter(model: PreTrainedModel, adapter: Adapter, factors: Factors) -> None:
    layers = lora.inject(model, list(factors), adapter.rank, adapter.alpha, adapter.base)
    for name, pair in factors.items():
        for part, values in pair.items():
            getattr(layers[name], f"lora_{part}").default.weight.copy_(values)
