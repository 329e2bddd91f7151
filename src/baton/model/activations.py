"""Activation recomputation, selective or of whole layers, to hold less memory until backward."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from baton.device.kernels import attention_kernels
from baton.model.towers import is_within, towers

Recipe = Callable[[], Tensor]


@contextmanager
def recomputation(model: nn.Module, share: float) -> Iterator[None]:
    """Recompute this share of the layers in full, and the others selectively."""
    with selective_recomputation(), full_recomputation(model, share):
        yield


def selective_recomputation() -> saved_tensors_hooks:
    """Within this context, autograd keeps no tensor that one cheap operation can make again.

    A product's and a SiLU's inputs are kept for their own backward anyway, so their results need
    not be. In a Llama layer that is nearly half of all activations, and no matrix product reruns.
    """
    return saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Tensor | Recipe:
    node: Any = tensor.grad_fn
    if remake := getattr(node, "remake", None):  # a fused operation of `elementwise.py`
        return lambda: remake(*node.saved_tensors)
    name = node.name() if node else None
    if name == "SiluBackward0":
        return lambda: F.silu(node._saved_self)
    # A factor is kept only if the other one needs a gradient.
    if name == "MulBackward0" and all(source for source, _ in node.next_functions):
        return lambda: node._saved_self * node._saved_other
    return tensor.detach()


def _unpack(packed: Tensor | Recipe) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    with torch.no_grad():
        return packed()


def _rerunnable(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a layer in the same context both times, although the second starts from backward."""
    with attention_kernels():
        return forward(*args, **kwargs)


def full_recomputation(model: nn.Module, share: float) -> AbstractContextManager[None]:
    """Within this context, the first `share` of the layers keep their input alone, and rerun.

    transformers' own switch works only in training mode, which would also turn dropout on.
    """
    layers = _layers(model, in_towers=False) if share else []
    return _recomputed(layers[: math.ceil(share * len(layers))])


def tower_recomputation(model: nn.Module) -> AbstractContextManager[None]:
    """All of the towers' layers rerun: they have up to 16 patches for each of an image's tokens."""
    return _recomputed(_layers(model, in_towers=True))


def _layers(model: Any, *, in_towers: bool) -> list[nn.Module]:
    paths = towers(model) if isinstance(model, PreTrainedModel) else []
    return [
        module
        for path, module in model.named_modules()
        if isinstance(module, GradientCheckpointingLayer) and is_within(path, paths) == in_towers
    ]


def _recomputed(layers: list[nn.Module]) -> AbstractContextManager[None]:
    return replaced_forwards(
        {
            layer: partial(checkpoint, partial(_rerunnable, layer.forward), use_reentrant=False)
            for layer in layers
        }
    )


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)
