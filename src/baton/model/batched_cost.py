"""The memory that a token takes in a model's own forward pass and cache.

No formula covers every family, so it is counted in a pass without weights, as a dry run can too.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from baton.attention import Kernels
from baton.model.batched_path import CACHE_NAMES
from baton.model.configs import first_setting
from baton.model.cost import TokenCost
from baton.model.hollow import TOKENS, Tally, hollow_model
from baton.model.own_scans import speed_up_scans
from baton.model.split import output_layer

logger = logging.getLogger(__name__)

_WINDOWS = ("sliding_window", "attention_chunk_size", "attention_window_size")


class _Counts(NamedTuple):
    """Rows of a `Tally`'s counts."""

    kept: np.ndarray  # for backward, in all
    layers: np.ndarray  # of that, in each layer that can be recomputed
    inputs: int  # what those keep then
    moments: np.ndarray
    cache: np.ndarray


class BatchedCost:
    """Gives the `TokenCost` for the longest sequence of a pass. Only the model's shapes matter."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, kernels: Kernels) -> None:
        self._kind, self._config, self._dtype = type(model), deepcopy(model.config), dtype
        self._kernels = kernels
        self._counts: dict[bool, _Counts | None] = {}

    def __call__(self, length: int) -> TokenCost:
        window = first_setting(self._config.get_text_config(decoder=True), *_WINDOWS)
        if not (counts := self._counted(bool(window) and length >= window)):
            return TokenCost.of(self._config, self._dtype, fast=False)
        # Where an operation has merged the tokens with another axis, they still count.
        scale = np.array([1, 1, length / TOKENS]) / TOKENS
        kept, layers, reading = counts.kept @ scale, counts.layers @ scale, counts.moments @ scale
        inputs = kept - layers.sum() + counts.inputs / TOKENS
        state, tokens, _ = counts.cache
        return TokenCost(
            cache=max(int(tokens / TOKENS), 1),
            activations=int(kept + reading.max()),
            recomputed=int(inputs + layers.max(initial=0) + reading.max()),
            inputs=int(inputs),
            reading=int(reading.max()),
            shared=0,
            state=int(state),
        )

    def _counted(self, is_windowed: bool) -> _Counts | None:
        if is_windowed not in self._counts:
            try:
                config = _narrowed(self._config) if is_windowed else self._config
                with torch.random.fork_rng([]), torch.inference_mode(False):
                    model = hollow_model(self._kind, config, self._dtype)
                    speed_up_scans(model, self._kernels)
                    self._counts[is_windowed] = _count(model)
            except Exception as error:  # a model's own code may raise anything
                logger.info(
                    "The model does not run without weights, so its memory is taken to be that of "
                    "a usual one of its size: %r",
                    error,
                )
                self._counts[is_windowed] = None
        return self._counts[is_windowed]


def _narrowed(config: PreTrainedConfig) -> PreTrainedConfig:
    """With windows that the pass exceeds. Those need masks, which take memory for each pair."""
    config = deepcopy(config)
    text = config.get_text_config(decoder=True)
    for name in _WINDOWS:
        if vars(text).get(name):
            setattr(text, name, min(getattr(text, name), TOKENS // 2))
    return config


def _count(model: PreTrainedModel) -> _Counts:
    if head := output_layer(model):  # it works in chunks, and is counted apart
        head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :0])
    with (
        Tally() as passing,
        torch.enable_grad(),
        saved_tensors_hooks(passing.keep, lambda _: torch.empty(0)),
        _by_layer(model, passing) as (layers, inputs),
    ):
        _run(model, use_cache=False)
    with Tally() as caching, torch.no_grad():
        output = _run(model, use_cache=True)
        cache = caching.alive
    if not any(name in output for name in CACHE_NAMES):  # it is the caller's to keep
        cache = cache + np.array(
            [0, TOKENS * TokenCost.of(model.config, model.dtype, False).cache, 0]
        )
    moments = np.unique(passing.moments, axis=0)
    return _Counts(passing.kept, np.reshape(layers, (-1, 3)), sum(inputs), moments, cache)


def _run(model: PreTrainedModel, use_cache: bool) -> Any:
    ids = torch.full((1, TOKENS), model.config.get_text_config(decoder=True).vocab_size // 2)
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=use_cache)


@contextmanager
def _by_layer(model: nn.Module, tally: Tally) -> Iterator[tuple[list[np.ndarray], list[int]]]:
    """What each call of a layer keeps, and the size of its input."""
    layers: list[np.ndarray] = []
    inputs: list[int] = []

    def before(_: nn.Module, args: tuple[Any, ...]) -> None:
        layers.append(-tally.kept)
        inputs.append(sum(each.nbytes for each in args[:1] if isinstance(each, Tensor)))

    def after(*_: Any) -> None:
        layers[-1] += tally.kept

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                hooks.enter_context(layer.register_forward_pre_hook(before))
                hooks.enter_context(layer.register_forward_hook(after))
        yield layers, inputs
