"""Sampling on a CPU: the layers of Llama and its kin in a quarter of the operations.

Between two matrix products the processor's caches hold nothing but weights, so every small
operation starts cold, and together they take as long as the products. The learner keeps
transformers' layers, so each step's self-check compares the two.
"""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from baton.device.hardware import free_bytes
from baton.device.packed import PackedLinear, can_pack
from baton.model import Policy
from baton.model.activations import replaced_forwards
from baton.model.attention import Layout, attend
from baton.model.linear import Linear
from baton.model.tree import fold

logger = logging.getLogger(__name__)

_MODEL_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3"})


class Forward:
    """The model's own forward pass, for the batched engine."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def hidden(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        with self._layers():
            return self._policy.hidden(tokens, positions, layout)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._policy.head.logits(hidden)

    def _layers(self) -> AbstractContextManager[None]:
        return nullcontext()


class FusedForward(Forward):
    """Works on a copy of the present weights, which takes the room of the freed gradients."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._fused = {layer: _Layer(layer) for layer in policy.model.base_model.layers}
        self._head = PackedLinear(policy.head.weight, policy.head.bias)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def _layers(self) -> AbstractContextManager[None]:
        return replaced_forwards(self._fused)


@torch.no_grad()
def can_fuse(policy: Policy) -> bool:
    model = policy.model
    if not (
        can_pack(policy.device, policy.dtype)
        and model.config.model_type in _MODEL_TYPES
        and all(type(m) is Linear for name, m in model.named_modules() if name.endswith("_proj"))
        and 2 * sum(weight.nbytes for weight in model.parameters()) < free_bytes(policy.device)
    ):
        return False
    tree = fold([policy.probe(3, 11, 4)], policy.device)
    try:
        own, fused = (
            forward.logits(forward.hidden(tree.tokens, tree.positions, tree.layout()))
            for forward in (Forward(policy), FusedForward(policy))
        )
    except (TypeError, AttributeError, RuntimeError) as error:
        logger.info("Sampling goes on without fused layers: %r", error)
        return False
    return policy.agree(own, fused)


class _Norm:
    """RMSNorm over n numbers, as x / hypot(|x|, sqrt(n eps)) * sqrt(n) weight."""

    def __init__(self, norm: Any, weight: Tensor | None = None) -> None:
        count = len(norm.weight)
        self.weight = (norm.weight if weight is None else weight) * count**0.5
        self.floor = self.weight.new_tensor((count * norm.variance_epsilon) ** 0.5)

    def __call__(self, states: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True).hypot_(self.floor)
        return torch.div(states, length).mul_(self.weight)


class _Layer:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        if type(mlp.act_fn).__name__ not in ("SiLU", "SiLUActivation"):
            raise TypeError(f"the activation is {mlp.act_fn}")
        parts = attention.q_proj, attention.k_proj, attention.v_proj
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        self.qkv = PackedLinear(torch.cat([part.weight for part in parts]), bias)
        self.out, self.gate, self.up, self.down = (
            PackedLinear(part.weight, part.bias)
            for part in (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        )
        self.first, self.second = (
            _Norm(layer.input_layernorm),
            _Norm(layer.post_attention_layernorm),
        )
        self.name, self.scale, self.size = id(attention), attention.scaling, attention.head_dim
        self.heads = [part.out_features // self.size for part in parts[:2]]
        self.signs = parts[0].weight.new_ones(self.size)
        self.signs[: self.size // 2] = -1
        self.head_norm = None
        if hasattr(attention, "q_norm"):
            norms = zip((attention.q_norm, attention.k_norm), self.heads, strict=True)
            weights = torch.cat([norm.weight.expand(count, -1) for norm, count in norms])
            self.head_norm = _Norm(attention.q_norm, weights)

    def __call__(
        self,
        hidden: Tensor,
        *,
        attention_mask: int | None,  # the sliding window
        position_embeddings: tuple[Tensor, Tensor],
        baton_layout: Layout,
        **_: Any,
    ) -> Tensor:
        tokens = hidden.shape[1]
        states = self.qkv(self.first(hidden))
        turned, value = states.view(tokens, -1, self.size).tensor_split([sum(self.heads)], dim=1)
        if self.head_norm:
            turned = self.head_norm(turned)
        cos, sin = (part.view(tokens, 1, self.size) for part in position_embeddings)
        turned = turned.roll(self.size // 2, -1).mul_(sin * self.signs).addcmul_(turned, cos)
        query, key = turned.split_with_sizes(self.heads, dim=1)
        mixed = attend(baton_layout, self.name, query, key, value, self.scale, attention_mask)
        hidden = self.out.plus(mixed.reshape(1, tokens, -1), hidden)
        normed = self.second(hidden)
        return self.down.plus(self.up.times(normed, self.gate.silu(normed)), hidden)
