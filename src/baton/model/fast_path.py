"""Put a model on the fast path, where a pass is one flat row of tokens, and prove it there."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from baton.attention import LayerShape, Scoring
from baton.attention.tiles import TiledTree
from baton.device.kernels import attention_kernels
from baton.model.attention import IMPLEMENTATION, AttentionMetadata
from baton.model.linear import use_fast_layers
from baton.model.prefix_tree import prefix_tree


def last_states(
    model: PreTrainedModel, tokens: Tensor, positions: Tensor, metadata: AttentionMetadata
) -> Tensor:
    with attention_kernels():
        output = model.base_model(
            input_ids=tokens[None],
            position_ids=positions[None],
            # With none, transformers would search the positions for sequence boundaries.
            attention_mask=torch.ones_like(tokens, dtype=torch.bool)[None],
            use_cache=False,
            baton_metadata=metadata,
        )
    return output.last_hidden_state


@torch.no_grad()
def try_fast_path(policy: Any, layers: dict[LayerShape, None]) -> str | None:
    """Switch to the fast path if it gives transformers' logits. Otherwise say why not.

    `layers` gets each kind of attention layer that the probe meets.
    """
    sequences = [policy.probe(3, 11, 4), policy.probe(5, 2)]
    expected = torch.cat([policy.compared(sequence) for sequence in sequences])
    plain = policy.model.config._attn_implementation
    policy.model.set_attn_implementation(IMPLEMENTATION)
    tree = prefix_tree(sequences, policy.device)
    reference = TiledTree(tree.runs, policy.device)

    def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        _, key_heads, size = key.shape
        layers[LayerShape(query.shape[1], key_heads, size, query.dtype, scoring)] = None
        return reference(query, key, value, scoring)

    try:
        logits = policy.hidden(tree.tokens, tree.positions, AttentionMetadata(attend))
        logits = logits if policy.is_critic else policy.head.logits(logits)
        found = torch.cat([logits[torch.as_tensor(n, device=policy.device)] for n in tree.nodes])
        reason = None if policy.agree(found, expected) else "the fast path gave other logits"
    except (TypeError, AttributeError, RuntimeError) as error:
        reason = f"the fast path failed with {error!r}"
    if reason:
        policy.model.set_attn_implementation(plain)
    else:
        use_fast_layers(policy.model)
    return reason
