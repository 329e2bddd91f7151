"""Activation recomputation, selective or of whole layers, to hold less memory until backward."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from baton.device.kernels import attention_kernels

Recipe = Callable[[], Tensor]
in_recomputed_layer = ContextVar("in_recomputed_layer", default=False)


def selective_recomputation() -> saved_tensors_hooks:
    """Within this context, autograd keeps no tensor that one cheap operation can make again.

    A product's and a SiLU's inputs are kept for their own backward anyway, so their results need
    not be. In a Llama layer that is nearly half of all activations, and no matrix product reruns.
    """
    return saved_tensors_hooks(_pack, _unpack)


def recomputable(recipe: Recipe) -> Tensor:
    """Return `recipe()`, marked so that selective recomputation keeps the recipe in its place."""
    tensor = recipe()
    tensor.__dict__["recipe"] = recipe
    return tensor


def _pack(tensor: Tensor) -> Tensor | Recipe:
    if recipe := tensor.__dict__.get("recipe"):
        return recipe
    if tensor._base is not None and (whole := tensor._base.__dict__.get("recipe")):
        view = tensor.shape, tensor.stride(), tensor.storage_offset()  # kernels expand their masks
        return lambda: whole().as_strided(*view)
    node: Any = tensor.grad_fn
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
    token = in_recomputed_layer.set(True)
    try:
        with attention_kernels():
            return forward(*args, **kwargs)
    finally:
        in_recomputed_layer.reset(token)


def full_recomputation(model: nn.Module) -> AbstractContextManager[None]:
    """Within this context, each layer keeps its input alone and reruns during backward.

    transformers' own switch works only in training mode, which would also turn dropout on.
    """
    return replaced_forwards(
        {
            layer: partial(checkpoint, partial(_rerunnable, layer.forward), use_reentrant=False)
            for layer in model.modules()
            if isinstance(layer, GradientCheckpointingLayer)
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
