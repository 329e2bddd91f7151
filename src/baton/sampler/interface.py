"""What agents and the loop may ask of any sampler, and what a worker asks of its engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from baton.config import ModelConfig
from baton.records import Completion, Request


class Sampler(Protocol):
    """Generates responses: token ids in, token ids out."""

    async def generate(self, request: Request) -> Completion:
        """Continue one prompt. Concurrent calls are batched, which changes no token."""

    async def sleep(self) -> None:
        """Give up device memory before the weights change."""

    async def wake(self, version: int) -> None:
        """Serve again, with the weights that `version` steps have made and nothing older cached."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineSettings:
    """What an inference engine is started with."""

    model: ModelConfig
    dtype: torch.dtype
    max_tokens: int  # of a prompt with its response
    cache_bytes: int  # the KV cache that a full batch needs, or the user's budget
    colocated: bool  # a trainer has the device while the engine sleeps
    devices: Sequence[str]  # as in CUDA_VISIBLE_DEVICES, one for each rank of tensor parallelism
    kwargs: Mapping[str, Any] = field(default_factory=dict)  # the user's, for the engine itself
    wants_routes: bool = False  # whether requests will ask for a mixture's choices of experts
    has_images: bool = False  # whether requests may have any


class InferenceEngine(Sampler, Protocol):
    """A sampler that holds weights, such as the native one or vLLM.

    It starts asleep, and each update is `abort`, `sleep`, `begin`, `load`..., `wake`.
    """

    async def abort(self) -> None:
        """End every request in flight, with `StopReason.ABORT` and its tokens so far."""

    async def begin(self) -> None:
        """Have memory for the weights again. All of them are about to be loaded."""

    async def load(self, weights: Sequence[tuple[str, Tensor]]) -> None:
        """Whole tensors, named as in transformers' `state_dict`, valid until the return."""

    def close(self) -> None:
        """End the engine's processes."""
