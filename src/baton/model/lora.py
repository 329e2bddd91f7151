"""LoRA through peft. The model keeps its class, and peft's layers replace its linear ones."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from xxhash import xxh64_intdigest

from baton.config import ModelConfig
from baton.errors import ConfigError, suggestion
from baton.model.activations import replaced_forwards

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def targets(model: PreTrainedModel, settings: ModelConfig) -> dict[str, Any]:
    """The layers to adapt, by name. The output head is never among them."""
    linear = {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module is not model.get_output_embeddings()
    }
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
    return {name: module for name, module in linear.items() if f".{name}".endswith(ends)}


def adapter_parameters(model: PreTrainedModel, settings: ModelConfig) -> int:
    layers = targets(model, settings).values()
    return (settings.lora_rank or 0) * sum(sum(layer.weight.shape) for layer in layers)


def add_adapter(model: PreTrainedModel, settings: ModelConfig) -> None:
    """Freeze the model and give it an adapter that changes nothing yet, alike in every process."""
    from peft import LoraConfig, inject_adapter_in_model  # it takes a second to import

    assert settings.lora_rank
    layers = targets(model, settings)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    with torch.random.fork_rng(devices=[]):
        inject_adapter_in_model(config, model)
    config.base_model_name_or_path = settings.path
    for name, layer in _adapted(model).items():
        down = layer.lora_A.default.weight
        generator = torch.Generator().manual_seed(xxh64_intdigest(name.encode()))
        bound = down.shape[1] ** -0.5  # peft's own distribution
        values = torch.empty(down.shape, device="cpu").uniform_(-bound, bound, generator=generator)
        down.detach().copy_(values)


def has_adapter(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def adapter_off(model: nn.Module) -> AbstractContextManager[None]:
    """peft's own switch would also freeze the adapter, behind FSDP2's back."""
    return replaced_forwards({layer: layer.base_layer for layer in _adapted(model).values()})


def unwrapped(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


@torch.no_grad()
def merged_weight(layer: Any) -> Tensor:
    """W + scale B A as a new tensor, summed in float32. A layer without an adapter gives its W."""
    weight = unwrapped(layer).weight
    if unwrapped(layer) is layer:
        return weight
    up, down = (_whole(part.default.weight).float() for part in (layer.lora_B, layer.lora_A))
    change = (down.T @ up.T if layer.fan_in_fan_out else up @ down) * layer.scaling["default"]
    if isinstance(weight, DTensor):  # every rank has the same change, and keeps its rows
        change = distribute_tensor(
            change, weight.device_mesh, weight.placements, src_data_rank=None
        )
    return (weight + change).to(weight.dtype)


def merged_weights(model: nn.Module) -> dict[str, Tensor]:
    """The weights of a model without an adapter that computes the same. `model` is unchanged."""
    weights = {n.replace(".base_layer.", "."): w.detach() for n, w in model.named_parameters()}
    weights = {name: weight for name, weight in weights.items() if ".lora_" not in name}
    return weights | {f"{n}.weight": merged_weight(layer) for n, layer in _adapted(model).items()}


def merge(model: nn.Module) -> None:
    """Fold the adapter into the weights, for good."""
    for name, layer in _adapted(model).items():
        layer.base_layer.weight.data = merged_weight(layer)
        model.set_submodule(name, layer.base_layer)
    del model.peft_config


def adapter_config(model: Any) -> bytes:
    settings = model.peft_config["default"].to_dict() | {"inference_mode": True}
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted).encode()


def save_adapter(config: bytes, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Write the files for `PeftModel.from_pretrained`, from the model's trained weights."""
    folder.mkdir(parents=True, exist_ok=True)
    named = {f"base_model.model.{n.replace('.default.', '.')}": w for n, w in weights.items()}
    save_file(named, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    (folder / ADAPTER_CONFIG).write_bytes(config)


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
