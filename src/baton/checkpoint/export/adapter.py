"""A LoRA run's checkpoint, which holds the adapter alone."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from baton.checkpoint.export.skeleton import DTYPES
from baton.checkpoint.export.source import Source, Weight
from baton.config import ModelConfig
from baton.errors import CheckpointError, ConfigError
from baton.model import ModelSource
from baton.model.fingerprint import fingerprint
from baton.model.lora import ADAPTER_CONFIG, save_adapter


def write_adapter(source: Source, dtype: str | None, folder: Path) -> None:
    if ADAPTER_CONFIG not in source.files:
        raise CheckpointError(
            f"The checkpoint {source.place} is not of a baton run with model.lora_rank, so it has "
            "no adapter to write. Leave --adapter out."
        )
    weights = {n: weight.read(DTYPES[dtype or "float32"]) for n, weight in source.weights.items()}
    save_adapter(source.files[ADAPTER_CONFIG], weights, folder)


def with_base(source: Source, trust_remote_code: bool) -> Source:
    """The source with the weights that its adapter was trained on, if it holds an adapter alone."""
    files = dict(source.files)
    if ADAPTER_CONFIG not in files:
        return source
    config = json.loads(files.pop(ADAPTER_CONFIG))
    path = config["base_model_name_or_path"]
    try:
        if source.base_fingerprint not in (None, fingerprint(path)):
            raise ConfigError("Its files are gone or have changed.")
        base = ModelSource.open(ModelConfig(path=path, trust_remote_code=trust_remote_code))
        model = base.load(base.config.dtype or torch.float32, torch.device("cpu"))
    except (ConfigError, OSError) as error:
        raise CheckpointError(
            f"The checkpoint {source.place} holds an adapter for the model at {path}, which cannot "
            f"be merged with it. Put that model back, or export with --adapter.\n{error}"
        ) from None
    weights = _as_weights(model.state_dict(keep_vars=True)) | dict(source.weights)
    return replace(
        source, files=files, weights=weights, lora_scale=lambda rank: config["lora_alpha"] / rank
    )


def _as_weights(state: Mapping[str, Tensor]) -> dict[str, Weight]:
    weights = {t: Weight(t.dtype, t.shape, partial(_copy, t)) for t in state.values()}
    return {name: weights[tensor] for name, tensor in state.items()}


def _copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype, copy=True)
