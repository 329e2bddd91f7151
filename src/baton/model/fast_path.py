"""Put a model on the fast path, where a pass is one flat row of tokens, and prove it there."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from baton.attention import LayerShape, Scoring
from baton.attention.tiles import TiledTree
from baton.device.kernels import attention_kernels
from baton.model.architectures import architecture_of
from baton.model.architectures.base import RECURRENT_LAYERS
from baton.model.attention import IMPLEMENTATION, AttentionMetadata
from baton.model.latent import absorbed
from baton.model.linear import use_fast_layers
from baton.model.prefix_tree import TreeStates, prefix_tree
from baton.model.recurrence import Recurrence


def last_states(
    model: PreTrainedModel, tokens: Tensor, positions: Tensor, metadata: AttentionMetadata
) -> Tensor:
    mask: Any
    if recurrence := metadata.recurrence:
        recurrence = recurrence.split_by(metadata.ulysses)
        mask = dict.fromkeys(RECURRENT_LAYERS, recurrence) | {"full_attention": None}
    else:  # with none, transformers would search the positions for sequence boundaries
        mask = torch.ones_like(tokens, dtype=torch.bool)[None]
    with attention_kernels(), ExitStack() as hooks:
        if images := metadata.images:
            tokens, positions = images.ids(tokens), positions.movedim(0, -1)
            place = partial(_place_images, metadata)
            hooks.enter_context(
                model.get_decoder().register_forward_pre_hook(place, with_kwargs=True)
            )
        output = model.base_model(
            input_ids=tokens[None],
            position_ids=positions.unsqueeze(-2),
            attention_mask=mask,
            use_cache=False,
            baton_metadata=metadata,
        )
    return output.last_hidden_state


def _place_images(
    metadata: AttentionMetadata, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Just before the language model, which in Qwen3.5's causal class is all that there is."""
    if (embeddings := kwargs.get("inputs_embeds")) is None:
        embeddings = decoder.get_input_embeddings()(kwargs.pop("input_ids"))
    return args, kwargs | metadata.images.arguments(embeddings, metadata.ulysses)


def use_fast_mixers(model: PreTrainedModel) -> None:
    """Have the layers that join tokens obey a pass's `AttentionMetadata`. Weights stay put."""
    architecture = architecture_of(model.config)
    text = model.config.get_text_config(decoder=True)
    parts = [name for name in model.config.sub_configs if getattr(model.config, name) is text]
    model.set_attn_implementation(dict.fromkeys(["", *parts], IMPLEMENTATION))  # and no tower's
    for module in model.modules():
        if mixer := architecture.mixers.get(type(module).__name__):
            module.__class__ = _recurrent(module.__class__, mixer)
        elif type(module).__name__ == architecture.latent_attention:
            module.__class__ = _latent(module.__class__)
    if architecture.key_layers:
        owners = architecture.key_layers(text)
        for owner, layer in zip(owners, model.get_decoder().layers, strict=True):
            layer.self_attn.key_layer = owner


@cache
def _recurrent(base: Any, mixer: Callable[[Any, Tensor, Recurrence], Tensor]) -> Any:
    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(recurrence := kwargs.get("attention_mask"), Recurrence):
            return mixer(self, hidden_states.squeeze(0), recurrence)[None]
        return base.forward(self, hidden_states, *args, **kwargs)

    return type(f"Tree{base.__name__}", (base,), {"forward": forward})


@cache
def _latent(base: Any) -> Any:
    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (metadata := kwargs.get("baton_metadata")) and metadata.is_cached:
            turns = kwargs["position_embeddings"]
            return absorbed(self, hidden_states[0], turns, metadata)[None], None
        return base.forward(self, hidden_states, *args, **kwargs)

    return type(f"Absorbing{base.__name__}", (base,), {"forward": forward})


@torch.no_grad()
def try_fast_path(policy: Any, layers: dict[LayerShape, None]) -> str | None:
    """Switch to the fast path if it gives transformers' logits. Otherwise say why not.

    `layers` gets each kind of attention layer that the probe meets.
    """
    model, architecture = policy.model, architecture_of(policy.model.config)
    sequences = [policy.probe(3, 11, 4), policy.probe(5, 2)]
    expected = torch.cat([policy.compared(sequence) for sequence in sequences])
    plain = {"": model.config._attn_implementation} | {
        name: part._attn_implementation
        for name in model.config.sub_configs
        if (part := getattr(model.config, name))
    }
    tree = prefix_tree(sequences, policy.device)
    reference = TiledTree(tree.runs, policy.device)

    def attend(
        query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, sinks: Tensor | None
    ) -> Tensor:
        (_, key_heads, size), has_sinks = key.shape, sinks is not None
        layers[LayerShape(query.shape[1], key_heads, size, query.dtype, scoring, has_sinks)] = None
        return reference(query, key, value, scoring, sinks)

    def agrees(metadata: AttentionMetadata) -> bool:
        logits = policy.hidden(tree.tokens, tree.positions, metadata)
        logits = logits if policy.is_critic else policy.head.logits(logits)
        found = torch.cat([logits[torch.as_tensor(n, device=policy.device)] for n in tree.nodes])
        return policy.agree(found, expected)

    try:
        use_fast_mixers(model)
        if architecture.recurrent:
            shape = architecture.recurrent(model.config.get_text_config(decoder=True))
            policy.kernels = replace(policy.kernels, recurrent=((shape, policy.dtype),))
        ways = [AttentionMetadata(attend, recurrence=TreeStates(policy.kernels, tree).recurrence)]
        if architecture.latent_attention:
            ways.append(AttentionMetadata(reference, is_cached=True))
        reason = None if all(map(agrees, ways)) else "the fast path gave other logits"
    except (TypeError, AttributeError, KeyError, RuntimeError) as error:
        reason = f"the fast path failed with {error!r}"
    if reason:
        model.set_attn_implementation(plain)
    else:
        use_fast_layers(model)
    return reason
