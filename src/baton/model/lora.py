"""LoRA. The model keeps its class, and peft's layers replace its linear ones.

Fused experts keep their factors themselves, as `lora_A[name]`, [experts, rank, inputs], and
`lora_B[name]`, [experts, outputs, rank], which are split over ranks with their experts. peft's own
wrapper would build every expert's whole weight in each pass. A "layer" here is a linear layer or
one of the experts' 3-D weights, and goes by its name in the model without an adapter.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME
from xxhash import xxh64_intdigest

from baton.config import ModelConfig
from baton.config.models import ADAPTER_WEIGHTS, BASE_HASH, Adapter
from baton.errors import ConfigError, suggestion
from baton.model.activations import replaced_forwards
from baton.model.experts import is_experts, projections, router_paths, use_own_forward
from baton.model.files import LoadedNames, ModelFiles, sample_hash
from baton.model.towers import frozen_towers, is_within, towers, trained_towers

ALL_LINEAR, EXPERTS = "all-linear", "experts"  # in `model.lora_targets`
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_OF_A_TOWER = re.compile(r"\.(visual|vision_\w+|multi_modal_projector)\.")
# Excluding these is no mistake where the model has no such linear layer.
_NEVER_OR_TOWER = re.compile(r"visual|vision|multi_modal|audio|embed|router|gate$")
# peft could then not load the adapter.
_REFUSED_BY_PEFT = dict.fromkeys(
    ["falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"], ".out_proj"
)
Factors = dict[str, dict[str, torch.Tensor]]  # A and B, by the layer's name


class TowerNotAdapted(ConfigError):
    """`model.train_tower` is set, and the adapter has no layer of the tower."""


def linear_layers(model: PreTrainedModel) -> dict[str, Any]:
    """The linear layers that an adapter can have, by name. The LM head is never among them."""
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"
        if module is not model.get_output_embeddings()
    }


def expert_layers(model: nn.Module) -> list[str]:
    """The fused experts' weights that an adapter can have."""
    found = ((path, module) for path, module in model.named_modules() if is_experts(path, module))
    return [f"{path}.{name}" for path, module in found for name in projections(module)]


def is_of_experts(layer: str) -> bool:
    return layer.rpartition(".")[0].endswith(".experts") and layer.endswith("_proj")


def weight_name(layer: str) -> str:
    """In the model without an adapter."""
    return layer if is_of_experts(layer) else f"{layer}.weight"


def factor_name(layer: str, part: str) -> str:
    """Of "A" or "B", in the model with the adapter."""
    owner, _, name = layer.rpartition(".")
    if is_of_experts(layer):
        return f"{owner}.lora_{part}.{name}"
    return f"{layer}.lora_{part}.default.weight"


def is_transposed(model: nn.Module, layer: str) -> bool:
    """Whether its weight has the inputs before the outputs."""
    owner = model.get_submodule(weight_name(layer).rpartition(".")[0])
    return isinstance(owner, Conv1D | nn.Embedding) or getattr(owner, "is_transposed", False)


def shape_of(layer: Any) -> tuple[int, int]:
    """A linear layer's numbers of outputs and inputs."""
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, Conv1D) else (rows, columns)


def layer_shape(model: nn.Module, layer: str) -> tuple[int, ...]:
    """The same by name, after the number of experts if it has any."""
    if not is_of_experts(layer):
        return shape_of(model.get_submodule(layer))
    weight = model.get_parameter(layer)
    return tuple((weight.mT if is_transposed(model, layer) else weight).shape)


def factor_shapes(shape: tuple[int, ...], rank: int) -> dict[str, tuple[int, ...]]:
    *experts, rows, columns = shape
    return {"A": (*experts, rank, columns), "B": (*experts, rows, rank)}


def targets(model: PreTrainedModel, settings: ModelConfig) -> list[str]:
    """The names of the layers that a new adapter gets."""
    linear, experts, apart = list(linear_layers(model)), expert_layers(model), frozen_towers(model)
    refused = _REFUSED_BY_PEFT.get(model.config.model_type, ())
    linear = [name for name in linear if not is_within(name, apart)]
    routers = router_paths(model)
    usual = [name for name in linear if not (is_within(name, routers) or name.endswith(refused))]
    if not (usual or settings.lora_targets):
        raise ConfigError(
            f"model.lora_rank is set, but {type(model).__name__} has no plain linear layer for "
            "LoRA to adapt. Remove it."
        )
    chosen: set[str] = set()
    for target in settings.lora_targets or [ALL_LINEAR]:
        found = [name for name in linear if f".{name}".endswith(f".{target}")]
        # A bare down_proj is that of the dense layers and the shared experts.
        for name in experts if EXPERTS in target.split(".") else ():
            found += [name] * any(
                f".{each}".endswith(f".{target}") for each in (name, name.rpartition(".")[0])
            )
        if not (found := usual if target == ALL_LINEAR else found):
            known = sorted({name.rpartition(".")[2] for name in linear})
            known += sorted({name[name.rindex(EXPERTS) :] for name in experts})
            known += [EXPERTS] * bool(experts) + [ALL_LINEAR]
            raise ConfigError(
                f"model.lora_targets has {target}, which is no linear layer that LoRA can adapt."
                f"{suggestion(target, known)} Choose from {', '.join(known)}, or remove the key "
                "for all linear layers."
            )
        chosen.update(found)
    if settings.lora_exclude and not (chosen := chosen - _excluded(model, settings.lora_exclude)):
        raise ConfigError("model.lora_exclude leaves no layer to adapt. Exclude fewer.")
    if _misses_tower(model, chosen):
        known = sorted({n.rpartition(".")[2] for n in linear if not _misses_tower(model, [n])})
        but = " outside model.lora_exclude" * bool(settings.lora_exclude)
        raise TowerNotAdapted(
            f"model.train_tower is true, but model.lora_targets names no layer of the tower{but}. "
            f"Add some of {', '.join(known)}, or remove one of the two keys."
        )
    return [name for name in (*linear, *experts) if name in chosen]


def _excluded(model: PreTrainedModel, exclude: str | list[str]) -> set[str]:
    """As peft matches its `exclude_modules`: against the names in the whole model, with towers."""
    prefix = "model.language_model." if vars(model).get("lacks_its_towers") else "model."
    names = {name: re.sub(r"^model\.", prefix, name) for name in linear_layers(model)}
    names.setdefault("lm_head", "lm_head")
    found: set[str] = set()
    for entry in [exclude] if isinstance(exclude, str) else exclude:
        try:
            pattern = re.compile(entry if entry is exclude else rf"(.*\.)?{re.escape(entry)}")
        except re.error as error:
            raise ConfigError(
                f"model.lora_exclude is {entry}, which is no regular expression: {error}. Write "
                "one such as '.*mlp.*', or a list such as [down_proj]."
            ) from None
        matched = {name for name, whole in names.items() if pattern.fullmatch(whole)}
        if not (matched or _NEVER_OR_TOWER.search(entry)):
            raise ConfigError(
                f"model.lora_exclude has {entry}, which matches no linear layer. A list has ends "
                "of their names, and a regular expression must match a whole one, such as "
                f"{next(iter(names.values()))}."
            )
        found |= matched
    return found


def _misses_tower(model: PreTrainedModel, layers: Iterable[str]) -> bool:
    """Whether a tower is to be trained, and an adapter of these layers would leave it as it is."""
    paths = trained_towers(model)
    return bool(paths) and not any(is_within(layer, paths) for layer in layers)


def adapter_parameters(model: PreTrainedModel, layers: Iterable[str], rank: int) -> int:
    pairs = (factor_shapes(layer_shape(model, name), rank) for name in layers)
    return sum(torch.Size(shape).numel() for pair in pairs for shape in pair.values())


def new_alpha(settings: ModelConfig) -> float:
    assert settings.lora_rank
    return settings.lora_alpha or 2 * settings.lora_rank


def add_adapter(model: PreTrainedModel, settings: ModelConfig, seed: int = 0) -> None:
    """Freeze the model and give it an adapter that changes nothing yet, alike in every process."""
    assert settings.lora_rank
    rank, alpha = settings.lora_rank, new_alpha(settings)
    layers = targets(model, settings)
    inject(model, layers, rank, alpha, settings.path)
    for name in layers:
        down = model.get_parameter(factor_name(name, "A"))
        generator = torch.Generator().manual_seed(xxh64_intdigest(name.encode(), seed))
        bound = down.shape[-1] ** -0.5  # peft's own distribution
        values = torch.empty(down.shape, device="cpu").uniform_(-bound, bound, generator=generator)
        down.detach().copy_(values)


def inject(
    model: PreTrainedModel, layers: list[str], rank: int, alpha: float, base: str
) -> dict[str, Any]:
    """Freeze the model, and give factors to the layers named. Returns the modules with any."""
    from peft import LoraConfig, inject_adapter_in_model  # it takes a second to import

    linear = [name for name in layers if not is_of_experts(name)]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=linear,
        fan_in_fan_out=any(is_transposed(model, name) for name in linear),
    )
    model.requires_grad_(False)
    try:
        with torch.random.fork_rng(devices=[]):
            if linear:
                inject_adapter_in_model(config, model)
    except ValueError as error:  # as for a layer that Mamba's kernels read directly
        raise ConfigError(
            f"peft cannot adapt all of these layers. Name others with model.lora_targets.\n{error}"
        ) from None
    fused = list(filter(is_of_experts, layers))
    for name in fused:
        _adapt_experts(model, name, rank, alpha / rank)
    config.base_model_name_or_path, config.target_parameters = base, fused or None
    vars(model)["peft_config"] = {"default": config}
    return _adapted(model)


def _adapt_experts(model: nn.Module, layer: str, rank: int, scale: float) -> None:
    path, _, name = layer.rpartition(".")
    experts: Any = model.get_submodule(path)
    if not hasattr(experts, "lora_A"):
        experts.lora_A, experts.lora_B = nn.ParameterDict(), nn.ParameterDict()
    for part, shape in factor_shapes(layer_shape(model, layer), rank).items():
        getattr(experts, f"lora_{part}")[name] = getattr(experts, name).new_zeros(shape)
    experts.lora_scale = scale
    use_own_forward(experts)


def has_adapter(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """Run the base model. peft's own switch would freeze the adapter, behind FSDP2's back."""
    adapted = _adapted(model).values()
    scales = {each: each.lora_scale for each in adapted if unwrapped(each) is each}
    try:
        for experts in scales:
            experts.lora_scale = 0.0
        with replaced_forwards({each: each.base_layer for each in adapted if each not in scales}):
            yield
    finally:
        for experts, scale in scales.items():
            experts.lora_scale = scale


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
    """scale B A in float32, laid out as its layer's weight, which may be the experts'."""
    down, up = down.float(), up.float()
    return (down.mT @ up.mT if is_transposed else up @ down).mul_(scale)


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


def processor_place(adapter: Adapter | None, base: ModelFiles) -> ModelFiles:
    """An adapter may have its own processor, with the settings that it was trained under."""
    names = (IMAGE_PROCESSOR_NAME, PROCESSOR_NAME)
    has_own = adapter and any((adapter.folder / name).exists() for name in names)
    return ModelFiles(str(adapter.folder), None) if adapter and has_own else base


def read_factors(model: PreTrainedModel, adapter: Adapter, key: str) -> Factors:
    """Read a stored adapter's weights. `model` has no adapter yet, and may be a skeleton."""
    loaded, linear = LoadedNames(model), linear_layers(model)
    factors: Factors = {}
    wrapped = {stored: layer for layer, stored in peft_names(_fused(model, adapter)).items()}

    def unfit(cause: str) -> ConfigError:
        return ConfigError(
            f"{key} is {adapter.folder}, an adapter that does not fit {adapter.base}: {cause}. "
            "If that is its base, name a model that it is merged into."
        )

    for name, values in load_file(adapter.folder / ADAPTER_WEIGHTS).items():
        match = _FACTOR.fullmatch(name)
        paths = _spellings(match[1]) if match else []
        if match and (fused := next(filter(None, map(wrapped.get, paths)), None)):
            count = layer_shape(model, fused)[0]
            if values.ndim != 2 or values.shape[match[2] == "B"] != count * adapter.rank:
                raise unfit(f"{name} is not of {count} experts with rank {adapter.rank}")
            factors.setdefault(fused, {})[match[2]] = _from_peft(match[2], values, count)
            continue
        weight = next(filter(None, (loaded(f"{path}.weight") for path in paths)), None)
        if not weight and _OF_A_TOWER.search(name) and not towers(model):
            raise ConfigError(
                f"{key} is {adapter.folder}, an adapter that also changes a vision tower, which "
                f"{type(model).__name__} is loaded without. Set model.train_tower=true, or name "
                "the merged model."
            )
        layer = weight.name.removesuffix(".weight") if weight and not weight.part else None
        if not match or not layer or layer not in linear:
            raise unfit(f"{name} is of no linear layer of the language model")
        factors.setdefault(layer, {})[match[2]] = values
    for layer, pair in factors.items():
        shape = layer_shape(model, layer)
        shapes = {part: tuple(values.shape) for part, values in pair.items()}
        if shapes != factor_shapes(shape, adapter.rank):
            size = " x ".join(map(str, shape))
            raise unfit(f"{layer} has {size} weights, and factors of {shapes}")
    if not factors:
        raise unfit("it holds no weights")
    if _misses_tower(model, factors):
        raise TowerNotAdapted(
            f"model.train_tower is true, but the adapter at {key} ({adapter.folder}) has no layer "
            "of the tower. Remove the key, or name the merged model for a new adapter."
        )
    return factors


def _spellings(path: str) -> list[str]:
    """An adapter may name a layer as the whole model does, or as its language model alone."""
    whole = "model.language_model."
    old, new = (whole, "model.") if whole in path else ("model.", whole)
    return [path, path.replace(old, new, 1)]


def _fused(model: nn.Module, adapter: Adapter) -> list[str]:
    ends = tuple(f".{target}" for target in adapter.parameters)
    return [name for name in expert_layers(model) if f".{name}".endswith(ends)]


def peft_names(fused: Iterable[str]) -> dict[str, str]:
    """Where peft stores these experts' factors. It wraps them for each weight, `down_proj` last."""
    layers, names = set(fused), {}
    for layer in layers:
        path = layer.rpartition(".")[0]
        is_inner = f"{path}.down_proj" in layers - {layer}
        names[layer] = path + ".base_layer" * is_inner
    return names


def as_peft(part: str, values: Tensor) -> Tensor:
    """The experts' factor as peft has it: [experts x rank, inputs] or [outputs, rank x experts]."""
    return values.flatten(0, 1) if part == "A" else values.permute(1, 2, 0).flatten(1).contiguous()


def _from_peft(part: str, values: Tensor, count: int) -> Tensor:
    if part == "A":
        return values.unflatten(0, (count, -1))
    return values.unflatten(1, (-1, count)).permute(2, 0, 1)


@torch.no_grad()
def load_adapter(model: PreTrainedModel, adapter: Adapter, factors: Factors) -> None:
    inject(model, list(factors), adapter.rank, adapter.alpha, adapter.base)
    for name, pair in factors.items():
        for part, values in pair.items():
            model.get_parameter(factor_name(name, part)).copy_(values)
