"""A trained model, in storage or in workers, whose weights are read one at a time."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baton.checkpoint.paths import StoragePath
from baton.checkpoint.reader import Checkpoint, StoredTensor
from baton.errors import CheckpointError

CONFIG, GENERATION = "config.json", "generation_config.json"
# In a run's description, beside the files of the model as it was trained.
BASE, BASE_RECORD, BASE_TENSORS, CRITIC = "base/", "base.json", "base.safetensors", "critic/"


@dataclass(frozen=True, slots=True)
class LazyTensor:
    """A weight whose values are read only when they are written."""

    dtype: torch.dtype
    shape: torch.Size
    read: Callable[[torch.dtype], Tensor]  # gives a new tensor of that dtype

    def cast(self, dtype: torch.dtype) -> "LazyTensor":
        return LazyTensor(dtype, self.shape, self.read) if self.dtype.is_floating_point else self


@dataclass(frozen=True, slots=True, kw_only=True)
class ExportSource:
    """A trained model to export: its weights, its files and the settings of its run."""

    place: StoragePath
    description: Mapping[str, bytes]
    weights: Mapping[str, LazyTensor]  # names that are known to be tied have the same object
    dtype: str | None = None  # what to export in, if not the config's
    lora_scale: Callable[[int], float] | None = None  # from an adapter's rank
    settings: Mapping[str, Any] = field(default_factory=dict)  # of the run, if it is baton's
    is_critic: bool = False  # of such a run

    @property
    def files(self) -> dict[str, bytes]:
        """The config and tokenizer."""
        others = (BASE, BASE_RECORD, BASE_TENSORS, CRITIC)
        return {n: data for n, data in self.description.items() if not n.startswith(others)}

    def under(self, folder: str) -> dict[str, bytes]:
        return {n[len(folder) :]: d for n, d in self.description.items() if n.startswith(folder)}


def as_json(settings: Mapping[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, sort_keys=True) + "\n").encode()


def from_checkpoint(checkpoint: Checkpoint, *, is_critic: bool = False) -> ExportSource:
    """The policy, or the critic, of one of baton's checkpoints."""

    def read(stored: StoredTensor, dtype: torch.dtype) -> Tensor:
        values = torch.empty(stored.shape, dtype=dtype, device="cpu")
        checkpoint.fill([(stored, values)])
        return values

    place, description = checkpoint.place, checkpoint.description()
    run = checkpoint.part("run") if "run" in checkpoint.parts else None
    settings = run.get("settings", {}) if isinstance(run, dict) else {}
    if is_critic and not ("critic" in checkpoint.parts and "model.path" in settings):
        raise CheckpointError(
            f"The checkpoint {place} is not of a run with a critic. Leave --critic out."
        )
    if "model" not in checkpoint.parts:
        raise CheckpointError(
            f"The checkpoint {place} holds no model. Name one that was saved with model in "
            "save_contents."
        )
    if CONFIG not in description:
        raise CheckpointError(
            f"The model in {place} is not a transformers model, so it has no Hugging Face form. "
            "Load it with CheckpointManager, and leave hf_model out of save_contents."
        )
    part = checkpoint.part("critic" if is_critic else "model")
    state = {n: t for n, t in part.items() if isinstance(t, StoredTensor)}
    weights = {t: LazyTensor(t.dtype, t.shape, partial(read, t)) for t in state.values()}
    return ExportSource(
        place=place,
        description=description,
        weights={name: weights[stored] for name, stored in state.items()},
        settings=settings if "model.path" in settings else {},
        is_critic=is_critic,
    )
