"""The field's GPU kernels, flash-linear-attention and causal-conv1d, for one level at a time."""

import torch
from torch import Tensor

from baton.attention.recurrent.chunked import ChunkedSegments, Level
from baton.attention.recurrent.interface import Convolution, ScanInputs


class CausalConv1dSegments(ChunkedSegments):
    def _convolved(self, row: Tensor, layer: Convolution) -> Tensor:
        from causal_conv1d import causal_conv1d_fn

        activation = "silu" if layer.has_silu else None
        return causal_conv1d_fn(row.T[None], layer.weight, layer.bias, activation=activation)[0].T


class FlaSegments(ChunkedSegments):
    def _scanned(self, level: Level, initial: Tensor, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.simple_gla import chunk_simple_gla

        query, key, value, decay, beta = inputs
        group = value.shape[1] // key.shape[1]
        query, key = (each.repeat_interleave(group, 1) for each in (query, key))
        tensors = [each[None] for each in (query, key, value, decay)]
        options = {
            "initial_state": initial,
            "output_final_state": True,
            "cu_seqlens": level.bounds,
            "cu_seqlens_cpu": torch.from_numpy(level.host_bounds),
        }
        if beta is None:
            output, final = chunk_simple_gla(*tensors, scale=1.0, **options)
        else:
            output, final = chunk_gated_delta_rule(
                *tensors, beta[None], use_qk_l2norm_in_kernel=True, **options
            )
        return output[0], final
