"""Faster decoding on a CPU: all layers in one compiled call.

Between two matrix products the processor's caches hold nothing but weights, so each of torch's
small operations starts cold, and together they take as long as the products. The learner keeps
transformers' layers, so each step's self-check compares the two.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from baton.attention import Scoring
from baton.attention.paged import CompiledDecode, cache_words
from baton.device.kernels import call_compiled, compiled, float_word
from baton.model import Policy
from baton.model.architectures import architecture_of
from baton.model.attention import AttentionMetadata
from baton.model.elementwise import is_silu
from baton.model.linear import Linear
from baton.model.lora import merged_weight, unwrapped
from baton.model.prefix_tree import prefix_tree
from baton.sampler.forward import span_images
from baton.sampler.kv_cache import KVCache, Row, Span

logger = logging.getLogger(__name__)

_CALL_TOKENS = 96  # whose states stay in a core's own cache


def may_fuse(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `fuse` may succeed, as far as can be told without the model."""
    return (
        device.type == "cpu" and dtype == torch.float32 and architecture_of(config).has_fused_layers
    )


@torch.no_grad()
def fuse(policy: Policy) -> "FusedForward | None":
    """The fused forward pass, or None unless it gives the logits of the model's own layers."""
    model = policy.model
    if policy.tuning.runs_ahead or not may_fuse(model.config, policy.device, policy.dtype):
        return None
    if policy.kernels.decode is not CompiledDecode:  # whose attention the fused layers have
        return None
    if not (library := compiled(Path(__file__).with_name("fused.c"))):
        return None
    probe, windows = policy.probe(3, 11, 4), []
    tree = prefix_tree([probe], policy.device)
    hooks = [
        layer.register_forward_pre_hook(
            lambda _, __, given: windows.append(given["attention_mask"]), with_kwargs=True
        )
        for layer in model.get_decoder().layers
    ]
    try:
        metadata = AttentionMetadata(policy.kernels.tree(tree.runs))
        own = policy.head.logits(policy.hidden(tree.tokens, tree.positions, metadata))
        fused = FusedForward(policy, library, windows)
        span = Span(np.array(probe), np.arange(len(probe), dtype=np.int32))
        found = fused.logits(fused.hidden(KVCache(len(probe) + 1, 1), [span], [], None))
    except (TypeError, AttributeError, KeyError) as error:
        logger.info("Sampling goes on without fused layers: %r", error)
        return None
    finally:
        for hook in hooks:
            hook.remove()
    fused.reset()
    return fused if policy.agree(own, found) else None


class FusedForward:
    """All layers of Llama and its kin in one call of `fused.c`.

    It reads the weights in place. An adapter is merged into a copy of those that it changes.
    """

    keeps_cache = False

    def __init__(self, policy: Policy, library: Any, windows: Sequence[int | None]) -> None:
        self._policy, self._library, self._windows = policy, library, windows
        self._lanes: int = library.lanes()
        self._size: int = policy.model.get_decoder().layers[0].self_attn.head_dim
        self.reset()

    def reset(self) -> None:
        self._layers: np.ndarray | None = None  # an array of C's `Layer`
        self._held: list[Tensor] = []  # all that it points to

    def hidden(
        self, cache: KVCache, spans: Sequence[Span], rows: Sequence[Row], queued: Tensor | None
    ) -> Tensor:
        """As in `PagedForward`. No draw is ever queued here."""
        base = self._policy.model.get_decoder()
        if self._layers is None:
            pairs = zip(base.layers, self._windows, strict=True)
            self._layers = np.array([self._layer(*pair, cache) for pair in pairs], np.int64)
        described = [
            (path.ctypes.data, position, token)
            for new, path, *_ in spans
            for position, token in enumerate(new.tolist(), len(path) - len(new))
        ]
        described += [(row.slots.path.ctypes.data, row.position, row.token) for row in rows]
        columns = np.array(described, np.int64)
        tokens, ids = columns[:, :2].copy(), torch.from_numpy(columns[None, :, 2])
        if images := span_images(self._policy, spans):
            states = images.arguments(base.embed_tokens(images.ids(ids)))["inputs_embeds"]
        else:
            states = base.embed_tokens(ids)
        turns = base.rotary_emb(states, torch.from_numpy(tokens[None, :, 1]))
        # A token attends to earlier ones only, so a pass that fills can be cut anywhere.
        step = _CALL_TOKENS if spans else len(tokens)
        for start in range(0, len(tokens), step):
            own = slice(start, start + step)
            states[0, own] = self._run(tokens[own], *(part[0, own] for part in (states, *turns)))
        return base.norm(states[0])

    def logits(self, hidden: Tensor) -> Tensor:
        return self._policy.head.logits(hidden)

    def _run(self, tokens: np.ndarray, *parts: Tensor) -> Tensor:
        assert self._layers is not None
        hidden, cos, sin = map(self._panels, parts)
        outputs = self._layers[:, 2:28:4]  # of the seven products
        room = hidden.shape[1] + int(max(outputs[:, :3].sum(1).max(), outputs[:, 4].max()))
        spare = hidden.new_empty(len(hidden), room, self._lanes)
        sizes = len(self._layers), tokens, len(tokens), self._size
        call_compiled(self._library, "run_layers", self._layers, *sizes, hidden, cos, sin, spare)
        return hidden.mT.flatten(0, 1)[: len(tokens)]

    def _panels(self, rows: Tensor) -> Tensor:
        padded = F.pad(rows, (0, 0, 0, -len(rows) % self._lanes))
        return padded.reshape(-1, self._lanes, rows.shape[1]).mT.contiguous()

    def _layer(self, layer: Any, window: int | None, cache: KVCache) -> list[int]:
        attention, mlp = layer.self_attn, layer.mlp
        if not is_silu(mlp.act_fn):
            raise TypeError(f"the activation is {mlp.act_fn}")
        linears = [getattr(attention, f"{name}_proj") for name in "qkvo"]
        linears += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        words = [word for linear in linears for word in self._linear(linear)]
        of_heads = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
        for norm in (layer.input_layernorm, layer.post_attention_layernorm, *of_heads):
            weight, epsilon = (norm.weight, norm.variance_epsilon) if norm else (None, 0)
            words += [self._address(weight), float_word(epsilon)]
        like = layer.input_layernorm.weight.new_empty(
            0, linears[1].out_features // self._size, self._size
        )
        keys, values = cache.states(id(attention), like, like.clone())
        self._held += [keys, values]
        heads = linears[0].out_features // self._size
        return words + cache_words(keys, values, heads, Scoring(attention.scaling, window))

    def _linear(self, layer: Any) -> list[int]:
        if type(unwrapped(layer)) is not Linear:
            raise TypeError(f"a layer is {layer}")
        weight = merged_weight(layer)
        return [self._address(weight), self._address(layer.bias), *weight.shape]

    def _address(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        if tensor.dtype != torch.float32:
            raise TypeError(f"a weight is in {tensor.dtype}")
        self._held.append(tensor.detach().contiguous())
        return self._held[-1].data_ptr()
