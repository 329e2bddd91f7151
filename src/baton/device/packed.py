"""Weights in oneDNN's blocked layout, which a CPU multiplies by few rows much faster."""

import torch
from torch import Tensor


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()


class PackedLinear:
    """A copy of a linear layer's weights. Each form of the product is a single kernel."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 16)
        self._bias = bias
        self._unary = torch.ops.mkldnn._linear_pointwise.default
        self._binary = torch.ops.mkldnn._linear_pointwise.binary

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._unary(inputs, self._weight, self._bias, "none", [], "")

    def silu(self, inputs: Tensor) -> Tensor:
        return self._unary(inputs, self._weight, self._bias, "swish", [], "")

    def times(self, inputs: Tensor, factor: Tensor) -> Tensor:
        return self._binary(inputs, factor, self._weight, self._bias, "mul")

    def plus(self, inputs: Tensor, term: Tensor) -> Tensor:
        return self._binary(inputs, term, self._weight, self._bias, "add")
