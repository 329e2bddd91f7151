"""A PEFT state dict with its LoRA adapter merged into the weights."""

import logging
import re
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from baton.checkpoint.export.source import Source, Weight
from baton.errors import CheckpointError

logger = logging.getLogger(__name__)

_WRAPPERS = re.compile(r"^base_model\.model\.|\b(base_layer|modules_to_save\.default)\.")
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])\.default(?:\.weight)?")
_ADAPTER = re.compile(r"\.lora_(embedding_)?[AB]\.|\.lora_magnitude_vector\b")


def merged(source: Source, model: nn.Module) -> dict[str, Weight]:
    """The weights under the names that `model`, which has no adapter, gives them."""
    if not any(map(_ADAPTER.search, source.weights)):
        return dict(source.weights)
    weights: dict[str, Weight] = {}
    factors: dict[str, dict[str, Weight]] = {}
    for name, weight in source.weights.items():
        plain = _WRAPPERS.sub("", name)
        if match := _FACTOR.fullmatch(plain):
            factors.setdefault(match[1], {})[match[2]] = weight
        elif _ADAPTER.search(name):
            raise _unsupported(source, name)
        elif ".original_module." not in name:  # the untrained twin of one in modules_to_save
            weights[plain] = weight
    if not weights:
        raise CheckpointError(
            f"The checkpoint {source.place} holds a LoRA adapter without the model that it "
            "belongs to, as save_lora_only writes it. Save one without that setting."
        )
    if source.lora_scale is None:
        raise CheckpointError(
            f"The checkpoint {source.place} holds a LoRA adapter, but not its lora_alpha. For one "
            "of verl's, write the run's value to lora_train_meta.json there: {\"lora_alpha\": 32}. "
            "In a script of your own, use PEFT's save_pretrained."
        )
    modules = dict(model.named_modules())
    for name, pair in factors.items():
        base, down, up = weights.get(f"{name}.weight"), pair.get("A"), pair.get("B")
        if not (base and down and up):
            raise _unsupported(source, name)
        is_transposed = isinstance(modules.get(name), nn.Embedding | Conv1D)
        shape = (up.shape[0], *down.shape[1:])
        if base.shape != (shape[::-1] if is_transposed else shape) or len(shape) != 2:
            raise _unsupported(source, name)
        read = partial(_read, base, down, up, source.lora_scale(down.shape[0]), is_transposed)
        weights[f"{name}.weight"] = Weight(base.dtype, base.shape, read)
    logger.info("Merging the LoRA adapter into %d weights.", len(factors))
    return weights


def _read(
    base: Weight, down: Weight, up: Weight, scale: float, is_transposed: bool, dtype: torch.dtype
) -> Tensor:
    """W + scale * B A, summed in float32 and rounded once."""
    change = up.read(torch.float32) @ down.read(torch.float32)
    whole = base.read(torch.float32)
    return whole.add_(change.T if is_transposed else change, alpha=scale).to(dtype)


def _unsupported(source: Source, name: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot merge the adapter at {name} in {source.place}: baton merges one plain LoRA "
        "adapter on linear layers and embeddings. Use `python -m verl.model_merger`, and then PEFT."
    )
