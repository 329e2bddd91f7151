"""RMSNorm, SwiGLU and the head's softmax as one kernel each, where transformers runs several.

On a CPU in float32 they are those of `elementwise.c`. A GPU has torch's own fused norm.
"""

import logging
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton.attention import Kernels
from baton.device.kernels import call_compiled, compiled, has_fused_norm
from baton.model.architectures import architecture_of
from baton.model.linear import Linear

logger = logging.getLogger(__name__)


def has_compiled_kernels(kernels: Kernels) -> bool:
    return kernels.setting == "auto" and kernels.device.type == "cpu" and bool(library())


def is_silu(activation: nn.Module) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")


def fuse_layers(model: Any, kernels: Kernels) -> None:
    """Change how the model's norms, products and feed-forward blocks compute. Weights stay put."""
    is_compiled = model.dtype == torch.float32 and has_compiled_kernels(kernels)
    architecture, fuses_norms = architecture_of(model.config), has_fused_norm(kernels.device)
    for module in model.modules():
        name = type(module).__name__
        if isinstance(module, Linear):
            module.is_compiled = is_compiled
        elif name in architecture.norms and (is_compiled or fuses_norms):
            if hasattr(module, "weight"):
                norm = _offset_normalised if architecture.norms[name] else _normalised
                module.__class__ = _with_forward(module.__class__, norm)
        elif name in architecture.gated_norms and (is_compiled or fuses_norms):
            module.__class__ = _with_forward(module.__class__, _gated)
        elif name in architecture.mlps and is_compiled and is_silu(module.act_fn):
            module.__class__ = _with_forward(module.__class__, _fed_forward)


@cache
def _with_forward(base: Any, forward: Any) -> Any:
    return type(f"Fused{base.__name__}", (base,), {"forward": forward})


def epsilon_of(norm: Any) -> float:
    return vars(norm).get("variance_epsilon") or norm.eps


def _normalised(norm: Any, states: Tensor) -> Tensor:
    return _rms_norm(states, norm.weight, epsilon_of(norm))


def _offset_normalised(norm: Any, states: Tensor) -> Tensor:
    """In float32, as 1 plus a small weight would be rounded."""
    return _rms_norm(states.float(), norm.weight.float() + 1, epsilon_of(norm)).to(states.dtype)


def _gated(norm: Any, states: Tensor, gate: Tensor) -> Tensor:
    return _swiglu(gate, _normalised(norm, states))


def _fed_forward(mlp: Any, states: Tensor) -> Tensor:
    return mlp.down_proj(_swiglu(mlp.gate_proj(states), mlp.up_proj(states)))


def _rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if not states.is_cpu or not states.dtype == weight.dtype == torch.float32:
        return F.rms_norm(states, weight.shape, weight.to(states.dtype), epsilon)
    return _Norm.apply(library(), states.contiguous(), weight, epsilon)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if not gate.is_cpu or not gate.dtype == up.dtype == torch.float32:
        return F.silu(gate) * up
    return _SwiGlu.apply(library(), gate.contiguous(), up.contiguous())


def _sizes(states: Tensor) -> tuple[int, int]:
    return states.numel() // states.shape[-1], states.shape[-1]


def _run(kernels: Any, name: str, constants: tuple[Any, ...], *inputs: Tensor) -> Tensor:
    output = torch.empty_like(inputs[0])
    call_compiled(kernels, name, *inputs, *constants, *_sizes(output), output)
    return output


class _Norm(torch.autograd.Function):
    """Selective recomputation calls `remake` on what is saved, in place of keeping the result."""

    @staticmethod
    def forward(ctx: Any, kernels: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.kernels, ctx.epsilon = kernels, np.array([epsilon], np.float64)
        ctx.remake = partial(_run, kernels, "norm", (ctx.epsilon,))
        ctx.save_for_backward(states, weight)
        return ctx.remake(states, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        grads = torch.empty_like(states), weight.new_zeros(torch.get_num_threads(), len(weight))
        inputs = states, weight, ctx.epsilon, *_sizes(states), grad.contiguous()
        call_compiled(ctx.kernels, "norm_gradient", *inputs, *grads)
        return None, grads[0], grads[1].sum(0), None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.kernels, ctx.remake = kernels, partial(_run, kernels, "swiglu", ())
        ctx.save_for_backward(gate, up)
        return ctx.remake(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        inputs = gate, up, *_sizes(gate), grad.contiguous()
        call_compiled(ctx.kernels, "swiglu_gradient", *inputs, *grads)
        return None, *grads


def softmax_summary(logits: Tensor, targets: Tensor, kernels: Any = None) -> tuple[Tensor, ...]:
    """Each row's log p of its target, its entropy, its top logit and log sum exp(logit - top)."""
    sums = logits.new_empty(len(logits), 3, dtype=torch.float64)
    call_compiled(kernels or library(), "softmax_sums", logits.contiguous(), *logits.shape, sums)
    top, total, weighted = sums.T
    chosen = logits.gather(1, targets[:, None]).squeeze(1) - top - total.log()
    return chosen, total.log() - weighted / total, top, total.log()


def softmax_gradient(logits: Tensor, known: Tensor, kernels: Any = None) -> None:
    """In place. `known` has C's `Known` for each row."""
    assert logits.is_contiguous() and logits.dtype == known.dtype == torch.float32
    call_compiled(kernels or library(), "softmax_gradient", logits, *logits.shape, known)


@cache
def library() -> Any:
    """The compiled kernels, if they give torch's numbers on a small case."""
    kernels = compiled(Path(__file__).with_name("elementwise.c"))
    # The first call may come from within any pass.
    with torch.inference_mode(False), torch.enable_grad():
        if kernels and not _agrees(kernels):
            logger.warning("The compiled layers differ from torch's, so they are not used.")
            return None
    return kernels


def _agrees(kernels: Any) -> bool:
    numbers = torch.randn(4, 5, 300, generator=torch.Generator().manual_seed(0), device="cpu")
    inputs = [each.clone().requires_grad_() for each in (*numbers[:2], numbers[2, 0])]
    (gate, up, weight), grad = inputs, numbers[3]
    own = _Norm.apply(kernels, _SwiGlu.apply(kernels, gate, up), weight, 0.1)
    right = F.rms_norm(F.silu(gate) * up, weight.shape, weight, 0.1)
    found, expected = ([y, *torch.autograd.grad(y, inputs, grad)] for y in (own, right))

    logits, logprobs = numbers[0].clone(), gate.log_softmax(-1)
    summary = softmax_summary(logits, logits.new_zeros(5, dtype=torch.int64), kernels)
    entropy = -(logprobs.exp() * logprobs).sum(-1)
    known = torch.stack([*summary[2:], summary[1], *grad.T[:2]], 1).float()
    softmax_gradient(logits, known, kernels)
    logits[:, 0] += grad[:, 0]
    found += [summary[0].float(), summary[1].float(), logits]
    expected += [logprobs[:, 0], entropy]
    expected += torch.autograd.grad(expected[-2:], gate, list(grad.T[:2]))
    return all(torch.allclose(a, b, 1e-4, 1e-5) for a, b in zip(found, expected, strict=True))
