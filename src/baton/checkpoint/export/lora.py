"""Merge a LoRA adapter into weights."""

import json
import logging
import math
import re
from functools import partial

import torch
from torch import Tensor, nn

from baton.checkpoint.export.source import ExportSource, LazyTensor
from baton.config.models import ADAPTER_CONFIG
from baton.errors import CheckpointError
from baton.model import lora

logger = logging.getLogger(__name__)

_WRAPPERS = re.compile(r"^base_model\.model\.|\b(base_layer|modules_to_save\.default)\.")
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])\.default(?:\.weight)?")
_OF_EXPERTS = re.compile(r"(.+\.experts)\.lora_([AB])\.(\w+_proj)")
_ADAPTER = re.compile(r"\.lora_(embedding_)?[AB]\.|\.lora_magnitude_vector\b")


class LoraMerger:
    """Adds an adapter's changes to weights in float32, and rounds each sum once.

    At the last weight it warns if the rounding has cost much of what was learned.
    """

    def __init__(self, source: ExportSource, dtype: torch.dtype) -> None:
        self._source, self._dtype = source, dtype
        self._left, self._learned, self._lost = 0, 0.0, 0.0

    def add(self, weight: LazyTensor, change: LazyTensor) -> LazyTensor:
        self._left += 1
        return LazyTensor(self._dtype, weight.shape, partial(self._read, weight, change))

    def _read(self, weight: LazyTensor, change: LazyTensor, dtype: torch.dtype) -> Tensor:
        learned = change.read(torch.float32)
        whole = weight.read(torch.float32).add_(learned)
        if dtype == torch.float32:
            return whole
        rounded = whole.to(dtype)
        self._learned = math.hypot(self._learned, learned.norm())
        self._lost = math.hypot(self._lost, whole.sub_(rounded).norm())
        self._left -= 1
        if not self._left and self._lost > 0.05 * self._learned:
            logger.warning(
                "Rounding to %s loses %.0f%% of what the adapter in %s has learned. Leave --dtype "
                "out to keep it all.",
                *(dtype, 100 * self._lost / self._learned, self._source.place),
            )
        return rounded


def has_factors(source: ExportSource) -> bool:
    """Whether the weights include a LoRA adapter's."""
    return any(map(_ADAPTER.search, source.weights))


def merged(source: ExportSource, model: nn.Module, dtype: torch.dtype) -> dict[str, LazyTensor]:
    """A PEFT state dict's weights, under the names that `model`, which has no adapter, gives."""
    if not has_factors(source):
        return dict(source.weights)
    weights = {
        _WRAPPERS.sub("", name): weight
        for name, weight in source.weights.items()
        # The second is the untrained twin of one in modules_to_save.
        if not _ADAPTER.search(name) and ".original_module." not in name
    }
    if not weights:
        raise CheckpointError(
            f"The checkpoint {source.place} holds a LoRA adapter without the model that it "
            "belongs to, as save_lora_only writes it. Save one without that setting."
        )
    merger, found = LoraMerger(source, dtype), changes(source, model)
    for name, change in found.items():
        if name not in weights or weights[name].shape != change.shape:
            raise _unsupported(source, name.removesuffix(".weight"))
        weights[name] = merger.add(weights[name], change)
    logger.info("Merging the LoRA adapter into %d weights.", len(found))
    return weights


def changes(source: ExportSource, model: nn.Module) -> dict[str, LazyTensor]:
    """What the adapter adds to each weight of `model`."""
    factors: dict[str, dict[str, LazyTensor]] = {}
    for name in filter(_ADAPTER.search, source.weights):
        if match := _OF_EXPERTS.fullmatch(name):
            factors.setdefault(f"{match[1]}.{match[3]}", {})[match[2]] = source.weights[name]
        elif match := _FACTOR.fullmatch(_WRAPPERS.sub("", name)):
            factors.setdefault(match[1], {})[match[2]] = source.weights[name]
        else:
            raise _unsupported(source, name)
    weights, found = dict(model.named_parameters(remove_duplicate=False)), {}
    for name, pair in factors.items():
        down, up = pair.get("A"), pair.get("B")
        if not (down and up) or len(down.shape) != 2 + lora.is_of_experts(name):
            raise _unsupported(source, name)
        is_transposed = lora.weight_name(name) in weights and lora.is_transposed(model, name)
        sides = (up.shape[-2], down.shape[-1])[:: -1 if is_transposed else 1]
        read = partial(_product, down, up, _scale(source, down.shape[-2]), is_transposed)
        shape = torch.Size((*down.shape[:-2], *sides))
        found[lora.weight_name(name)] = LazyTensor(torch.float32, shape, read)
    return found


def peft_factors(source: ExportSource) -> dict[str, dict[str, LazyTensor]]:
    """A and B for each layer of a run's adapter, in the form that peft stores."""
    found: dict[str, dict[str, LazyTensor]] = {}
    for name, weight in source.weights.items():
        if match := _OF_EXPERTS.fullmatch(name):
            shape = lora.as_peft(match[2], torch.empty(weight.shape, device="meta")).shape
            stored = LazyTensor(weight.dtype, shape, partial(_as_peft, match[2], weight))
            found.setdefault(f"{match[1]}.{match[3]}", {})[match[2]] = stored
        else:
            layer, _, rest = name.partition(".lora_")
            found.setdefault(layer, {})[rest[0]] = weight
    return found


def _as_peft(part: str, weight: LazyTensor, dtype: torch.dtype) -> Tensor:
    return lora.as_peft(part, weight.read(dtype))


def _scale(source: ExportSource, rank: int) -> float:
    if source.lora_scale:
        return source.lora_scale(rank)
    if source.settings:
        return float(json.loads(source.description[ADAPTER_CONFIG])["lora_alpha"] / rank)
    raise CheckpointError(
        f"The checkpoint {source.place} holds a LoRA adapter, but not its lora_alpha. For one "
        "of verl's, write the run's value to lora_train_meta.json there: {\"lora_alpha\": 32}. "
        "In a script of your own, use PEFT's save_pretrained."
    )


def _product(
    down: LazyTensor, up: LazyTensor, scale: float, is_transposed: bool, dtype: torch.dtype
) -> Tensor:
    change = (up.read(torch.float32) @ down.read(torch.float32)).mul_(scale)
    return (change.mT if is_transposed else change).to(dtype)


def _unsupported(source: ExportSource, name: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot merge the adapter at {name} in {source.place}: baton merges one plain LoRA "
        "adapter on linear layers and embeddings. Use `python -m verl.model_merger`, and then PEFT."
    )
