"""The fast path's linear layer and its matrix products."""

from functools import cache, reduce
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton.device.hardware import tuning
from baton.device.kernels import call_compiled, compiled, onednn_linear, prefers_onednn

_LONG_SUM = 2**14
_COMPILED_ROWS = range(1, 65)  # more pay for the packed copy of the weight that libraries make
_COMPILED_WEIGHT = 2**16  # below this many numbers, the call costs more than it saves


@cache
def _library() -> Any:
    return compiled(Path(__file__).with_name("linear.c"))


def _compiled_product(inputs: Tensor, weight: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    output = inputs.new_empty(*inputs.shape[:-1], len(weight))
    layer = weight, 0 if bias is None else bias.contiguous(), *weight.shape
    call_compiled(_library(), "linear", *layer, inputs.contiguous(), rows, output)
    return output


def product(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, is_compiled: bool = False
) -> Tensor:
    """`F.linear`, by the library and in the order that are faster for this many rows."""
    rows = inputs.numel() // inputs.shape[-1]
    if (
        is_compiled
        and rows in _COMPILED_ROWS
        and weight.numel() >= _COMPILED_WEIGHT
        and inputs.dtype == weight.dtype == torch.float32
        and weight.is_contiguous()
        and _library()
    ):
        return _compiled_product(inputs, weight, bias, rows)
    if prefers_onednn(inputs, weight):
        return onednn_linear(inputs, weight, bias)
    if rows not in tuning(inputs.device).transposed_rows:
        return F.linear(inputs, weight, bias)
    flat = inputs.reshape(rows, -1)
    # BLAS repacks the right-hand matrix on every call, so the small one goes there. Its kernels
    # take 8 rows at a time, and a remainder above 2 costs more than a whole 8.
    if rows > 8 and rows % 8 > 2:
        output = torch.mm(weight, F.pad(flat, (0, 0, 0, -rows % 8)).T).T[:rows]
    else:
        output = torch.mm(weight, flat.T).T
    # With three axes, the copy runs on all threads.
    output = output[None].contiguous()
    if bias is not None:
        output += bias
    return output if inputs.ndim == 3 and len(inputs) == 1 else output.view(*inputs.shape[:-1], -1)


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (onednn_linear if prefers_onednn(inputs, weight) else F.linear)(inputs, weight, bias)


def input_gradient(weight: Tensor, grad: Tensor) -> Tensor:
    """`grad @ weight`. A long sum goes in parts where it would lose its small terms.

    For thin matrices MKL adds terms one by one, and errs by up to 1e-4 over a vocabulary.
    """
    is_blas = grad.is_cpu and grad.dtype == torch.float32 and not prefers_onednn(grad, weight.T)
    if not is_blas or len(weight) <= _LONG_SUM:
        return _linear(grad, weight.T)
    parts = zip(grad.split(_LONG_SUM, -1), weight.split(_LONG_SUM), strict=True)
    return reduce(Tensor.add_, (left @ right for left, right in parts))


def weight_gradient(weight: Tensor, grad: Tensor, inputs: Tensor) -> Tensor | None:
    """Add `grad.T @ inputs` straight into `weight.grad` where there is one, or else return it.

    That saves a temporary of the weight's size, and a pass over it, for each micro-batch.
    """
    if not weight.is_leaf or weight.grad is None:
        return _linear(grad.T, inputs.T)
    if prefers_onednn(grad.T, inputs.T):  # it cannot add in place, so it works in small parts
        for total, part in zip(weight.grad.split(2048), grad.T.split(2048), strict=True):
            total.add_(onednn_linear(part, inputs.T))
    else:
        weight.grad.addmm_(grad.T, inputs)
    return None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None)
        ctx.weight = weight  # saved-tensor hooks would give back a copy that has no `.grad`
        return _linear(inputs, weight, bias).detach()  # or no model could change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,) = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            input_gradient(ctx.weight, grad) if for_inputs else None,
            weight_gradient(ctx.weight, rows, inputs.flatten(0, -2)) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


class Linear(nn.Linear):
    """`nn.Linear` on the products above, whose backward adds to the gradient in place."""

    is_compiled = False  # whether `linear.c` may be used

    def forward(self, input: Tensor) -> Tensor:
        return self.product(input, self.bias)

    def product(self, input: Tensor, bias: Tensor | None) -> Tensor:
        if torch.is_grad_enabled():
            return _Product.apply(input, self.weight, bias)
        return product(input, self.weight, bias, self.is_compiled)


def use_fast_layers(model: nn.Module, *, sparse: bool = True) -> None:
    """Change how the model's linear layers and embedding compute. Their weights stay put."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
        elif isinstance(module, nn.Embedding):
            # A dense gradient fills a vocabulary-sized matrix with zeros for each micro-batch.
            # A sparse one waits for an accelerator, to count the ids that are not padding.
            module.sparse = sparse and (module.weight.is_cpu or module.padding_idx is None)
