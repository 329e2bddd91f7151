"""A model in storage, whose weights are read one at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from baton.checkpoint.places import Place
from baton.checkpoint.stored import Checkpoint, StoredTensor
from baton.errors import CheckpointError
from baton.model.lora import ADAPTER_CONFIG

CONFIG = "config.json"


@dataclass(frozen=True, slots=True)
class Weight:
    dtype: torch.dtype
    shape: torch.Size
    read: Callable[[torch.dtype], Tensor]  # gives a new tensor of that dtype

    def cast(self, dtype: torch.dtype) -> "Weight":
        return Weight(dtype, self.shape, self.read) if self.dtype.is_floating_point else self


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    place: Place
    files: Mapping[str, bytes]  # config and tokenizer
    weights: Mapping[str, Weight]  # names that are known to be tied have the same object
    dtype: str | None = None  # what to export in, if not the config's
    lora_scale: Callable[[int], float] | None = None  # from an adapter's rank
    base_fingerprint: str | None = None  # of the model that a run began with


def from_checkpoint(checkpoint: Checkpoint) -> Source:
    def read(stored: StoredTensor, dtype: torch.dtype) -> Tensor:
        values = torch.empty(stored.shape, dtype=dtype, device="cpu")
        checkpoint.fill([(stored, values)])
        return values

    place, files = checkpoint.place, checkpoint.description()
    if "model" not in checkpoint.parts:
        raise CheckpointError(
            f"The checkpoint {place} holds no model. Name one that was saved with model in "
            "save_contents."
        )
    if CONFIG not in files:
        raise CheckpointError(
            f"The model in {place} is not a transformers model, so it has no Hugging Face form. "
            "Load it with CheckpointManager, and leave hf_model out of save_contents."
        )
    state = {n: t for n, t in checkpoint.part("model").items() if isinstance(t, StoredTensor)}
    weights = {t: Weight(t.dtype, t.shape, partial(read, t)) for t in state.values()}
    run = checkpoint.part("run") if ADAPTER_CONFIG in files and "run" in checkpoint.parts else {}
    return Source(
        place=place,
        files=files,
        weights={name: weights[stored] for name, stored in state.items()},
        base_fingerprint=run.get("settings", {}).get("fingerprint.model"),
    )
