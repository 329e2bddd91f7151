"""LoRA through peft. The model keeps its class, and peft's layers replace its linear ones."""

import json
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from xxhash import xxh64_intdigest

from baton.config import ModelConfig
from baton.config.models import ADAPTER_WEIGHTS, BASE_HASH, Adapter
from baton.errors import ConfigError, suggestion
from baton.model.activations import replaced_forwards
from baton.model.files import LoadedNames, ModelFiles, sample_hash

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
Factors = dict[str, dict[str, torch.Tensor]]  # A and B, by the layer's name


def linear_layers(model: PreTrainedModel) -> dict[str, Any]:
    """The layers that an adapter can have, by name. The LM head is never among them."""
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module is not model.get_output_embeddings()
    }


def shape_of(layer: Any) -> tuple[int, int]:
    """A linear layer's numbers of outputs and inputs."""
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, Conv1D) else (rows, columns)


def targets(model: PreTrainedModel, settings: ModelConfig) -> list[str]:
    """The names of the layers that a new adapter gets."""
    linear = linear_layers(model)
    if not linear:
        raise ConfigError(
            f"model.lora_rank is set, but {type(model).__name__} has no plain linear layer for "
            "LoRA to adapt. Remove it."
        )
    known = sorted({name.rpartition(".")[2] for name in linear})
    for target in settings.lora_targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            raise ConfigError(
                f"model.lora_targets has {target}, which is no linear layer that LoRA can adapt."
                f"{suggestion(target, known)} Choose from {', '.join(known)}, or remove the key "
                "for all of them."
            )
    ends = tuple(f".{target}" for target in settings.lora_targets or known)
    return [name for name in linear if f".{name}".endswith(ends)]


def adapter_parameters(model: PreTrainedModel, layers: Iterable[str], rank: int) -> int:
    return rank * sum(sum(shape_of(model.get_submodule(name))) for name in layers)


def new_alpha(settings: ModelConfig) -> float:
    assert settings.lora_rank
    return settings.lora_alpha or 2 * settings.lora_rank


def add_adapter(model: PreTrainedModel, settings: ModelConfig, seed: int = 0) -> None:
    """Freeze the model and give it an adapter that changes nothing yet, alike in every process."""
    assert settings.lora_rank
    rank, alpha = settings.lora_rank, new_alpha(settings)
    for name, layer in inject(model, targets(model, settings), rank, alpha, settings.path).items():
        down = layer.lora_A.default.weight
        generator = torch.Generator().manual_seed(xxh64_intdigest(name.encode(), seed))
        bound = down.shape[1] ** -0.5  # peft's own distribution
        values = torch.empty(down.shape, device="cpu").uniform_(-bound, bound, generator=generator)
        down.detach().copy_(values)


def inject(
    model: PreTrainedModel, layers: list[str], rank: int, alpha: float, base: str
) -> dict[str, Any]:
    """Put peft's layers in the place of those named, and return them."""
    from peft import LoraConfig, inject_adapter_in_model  # it takes a second to import

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=layers,
        fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in layers),
    )
    try:
        with torch.random.fork_rng(devices=[]):
            inject_adapter_in_model(config, model)
    except ValueError as error:  # as for a layer that Mamba's kernels read directly
        raise ConfigError(
            f"peft cannot adapt all of these layers. Name others with model.lora_targets.\n{error}"
        ) from None
    config.base_model_name_or_path = base
    return _adapted(model)


def has_adapter(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def adapter_off(model: nn.Module) -> AbstractContextManager[None]:
    """Run the base model. peft's own switch would freeze the adapter, behind FSDP2's back."""
    return replaced_forwards({layer: layer.base_layer for layer in _adapted(model).values()})


def unwrapped(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


@torch.no_grad()
def merged_weight(layer: Any) -> Tensor:
    """W + scale B A as a new tensor, summed in float32. A layer without an adapter gives its W."""
    weight = unwrapped(layer).weight
    if unwrapped(layer) is layer:
        return weight
    down, up = (part.default.weight for part in (layer.lora_A, layer.lora_B))
    change = weight_change(down, up, layer.scaling["default"], layer.fan_in_fan_out)
    return (weight + change).to(weight.dtype)


def weight_change(down: Tensor, up: Tensor, scale: float, is_transposed: bool) -> Tensor:
    """scale B A in float32, laid out as its layer's weight."""
    down, up = down.float(), up.float()
    return (down.T @ up.T if is_transposed else up @ down).mul_(scale)


def adapter_config(model: Any) -> bytes:
    settings = model.peft_config["default"].to_dict() | {"inference_mode": True}
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted).encode()


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def check_base(adapter: Adapter, files: ModelFiles, key: str) -> None:
    """Refuse a base whose folder has been written over since the adapter was trained on it."""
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
    """Read a stored adapter's weights. `model` has no adapter yet, and may be a skeleton."""
    loaded, linear = LoadedNames(model), linear_layers(model)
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
        rows, columns = shape_of(linear[layer])
        shapes = {part: tuple(values.shape) for part, values in pair.items()}
        if shapes != {"A": (adapter.rank, columns), "B": (rows, adapter.rank)}:
            raise unfit(f"{layer} has {rows} x {columns} weights, and factors of {shapes}")
    if not factors:
        raise unfit("it holds no weights")
    return factors


@torch.no_grad()
def load_adapter(model: PreTrainedModel, adapter: Adapter, factors: Factors) -> None:
    layers = inject(model, list(factors), adapter.rank, adapter.alpha, adapter.base)
    for name, pair in factors.items():
        for part, values in pair.items():
            getattr(layers[name], f"lora_{part}").default.weight.copy_(values)
