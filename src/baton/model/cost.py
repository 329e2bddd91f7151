"""The memory that a token takes in a pass and in the sampler's cache."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from transformers import PreTrainedConfig

from baton.attention.recurrent.interface import FIRST_SLOT
from baton.model.architectures import architecture_of
from baton.model.architectures.base import RECURRENT_LAYERS, Architecture
from baton.model.configs import first_setting

# The states that a sequence needs to start: its own, its context's, and where that leaves the tree.
ADMISSION_STATES = 3
_KEPT_BY_ACTIVATION = {"silu": 2, "gelu_new": 5, "relu2": 2}  # tensors of a block's inner width
_SHARED_EXPERTS = "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"
_TOWER_WORKING = 20  # times a patch's width, for the layer that runs again
_WITHOUT_KEYS = 1024  # bytes for the books on a cached token, where no layer attends


@dataclass(frozen=True, slots=True)
class TokenCost:
    """Bytes that each token of a pass takes on one rank."""

    cache: int  # while sampling, which no layout splits
    activations: int  # the most between forward and backward
    recomputed: int  # the same, when layers are recomputed
    inputs: int  # of that, what is held while no layer is at work
    reading: int  # in a pass without gradients
    shared: int  # further ones, for a prompt's token that several micro-batches attend to
    state: int = 0  # of a hybrid, for each sequence and not each token

    @classmethod
    def of(
        cls,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        fast: bool,
        parallel: tuple[int, int, int] = (1, 1, 1),
    ) -> Self:
        """An estimate from the config alone, for these tensor, sequence and expert sizes."""
        tensor, sequence, _ = parallel
        config, size = config.get_text_config(decoder=True), dtype.itemsize
        layers = _layers(config, size, tensor, sequence)
        hidden = size * _hidden(config)
        kept, working = sum(each.kept for each in layers), max(each.working for each in layers)
        if not fast:
            kept += sum(each.remade for each in layers)
        # A prompt's keys are copied in float32, get a gradient, and join each micro-batch's own.
        shared = sum(each.keys for each in layers) * (4 + size + (4 if size < 4 else 0))
        inputs = (len(layers) + 2) * hidden  # with the last norm's input and output
        costs = (
            kept + working + 2 * hidden,
            # Half of what backward works with is otherwise recomputed selectively, and here kept.
            inputs + max(each.kept + each.remade + each.working // 2 for each in layers),
            inputs,
            working,
            shared if fast else 0,
        )
        whole = _layers(config, size, 1, 1)
        cache = sum(each.cached for each in whole) * size or _WITHOUT_KEYS
        state = sum(each.state for each in whole)
        return replace(cls(cache, *(cost // sequence for cost in costs)), state=state)

    def with_tower(self, config: PreTrainedConfig, dtype: torch.dtype, share: float) -> Self:
        """Where a trained tower gives this `share` of the tokens. Its layers keep their inputs."""
        tower = getattr(config, "vision_config", config)
        width = first_setting(tower, "embed_dim", "hidden_size") or 1024
        depth = first_setting(tower, "depth", "num_hidden_layers") or 32
        patches = (first_setting(tower, "spatial_merge_size") or 4) ** 2  # for each token
        more = int(share * patches * width * (depth + _TOWER_WORKING) * dtype.itemsize)
        return replace(self, activations=self.activations + more, recomputed=self.recomputed + more)

    def least_cache(self, tokens: int) -> int:
        """The bytes of a sampler's cache that holds one sequence of so many tokens."""
        return (tokens + 1) * self.cache + (FIRST_SLOT + ADMISSION_STATES) * self.state

    def full_cache(self, tokens: int, sequences: int) -> int:
        """The same for many at once. Beside its own states, each has room for a snapshot's."""
        return (tokens - 1) * self.cache + 2 * sequences * self.state + self.least_cache(0)

    @property
    def state_tokens(self) -> int:
        """As how many tokens a sequence's states count in training, with their gradients."""
        return 2 * self.state // self.activations


class _Cost(NamedTuple):
    """A block's or a layer's bytes for a token, summed over the sequence ranks."""

    kept: int  # for backward, with selective recomputation
    remade: int  # what is kept as well without it
    working: int  # what lives only while a pass is there
    keys: int = 0  # with the values, and in numbers instead of bytes
    cached: int = 0  # the same, as the sampler holds them
    state: int = 0


def _layers(config: PreTrainedConfig, size: int, tensor: int, sequence: int) -> list[_Cost]:
    family, hidden = architecture_of(config), _hidden(config)
    count = first_setting(config, "num_hidden_layers", "decoder_layers") or 32
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * count
    owners = family.key_layers(config) if family.key_layers else range(len(kinds))
    layers = []
    for number, kind in enumerate(kinds):
        own = config.per_layer_config[number] if getattr(config, "is_heterogeneous", 0) else config
        blocks = []
        if family.recurrent and kind in RECURRENT_LAYERS:
            blocks.append(_recurrent(family, own, size))
        elif not family.has_single_blocks or "attention" in kind:
            block = _attention(family, own, size, tensor, sequence)
            blocks.append(block if owners[number] == number else block._replace(cached=0))
        if not (family.has_single_blocks and blocks):
            blocks.append(_feed_forward(own, size, tensor, _is_dense(config, number, kind)))
        total = _Cost(*map(sum, zip(*blocks, strict=True)))
        normed = len(blocks) * hidden * (2 if family.norms_outputs else 1)
        layers.append(
            total._replace(
                kept=total.kept + _norm(normed, size),
                remade=total.remade + len(blocks) * (2 if size == 4 else 1) * hidden * size,
                working=max(block.working for block in blocks) + 3 * hidden * 4,
            )
        )
    return layers


def _hidden(config: PreTrainedConfig) -> int:
    return first_setting(config, "hidden_size", "d_model") or 1024


def _norm(numbers: int, size: int) -> int:
    """A norm keeps its input in float32, and its result too if that has to be rounded."""
    return numbers * (4 if size == 4 else 4 + size)


def _attention(
    family: Architecture, config: PreTrainedConfig, size: int, tensor: int, sequence: int
) -> _Cost:
    hidden, heads = _hidden(config), first_setting(config, "num_attention_heads") or 1
    head_size = first_setting(config, "head_dim") or hidden // heads
    ranks, normed, latent = _ranks_in(config, "attn", tensor), 0, 0
    if family.latent_attention:
        head_size = max(config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim)
        ranks, latent = 1, config.kv_lora_rank + config.qk_rope_head_dim
        normed = latent + (config.q_lora_rank or 0)
    key_heads = max((first_setting(config, "num_key_value_heads") or heads) // ranks, 1)
    queries = heads * head_size // ranks
    keys = 2 * math.lcm(key_heads, sequence) * head_size  # repeated where too few
    normed += queries + key_heads * head_size if family.norms_queries else 0
    kept = _norm(normed, size) + (2 * queries + keys) * size  # attention's inputs and output
    kept += family.attention_copies * queries * size
    # Backward has their gradients, in float32 too, and may repeat the keys' for every head.
    working = (4 * queries + 2 * keys) * size + 4 * (queries + keys)
    inputs = hidden * size * (tensor > 1)  # the collective on them keeps them from being remade
    return _Cost(kept + inputs, -inputs, working, keys, latent or keys)


def _recurrent(family: Architecture, config: PreTrainedConfig, size: int) -> _Cost:
    assert family.recurrent
    shape = family.recurrent(config)
    channels, inner = shape.channels, shape.heads * shape.value_size
    keys = shape.heads * shape.key_size
    # The convolution's input and output, and the gated norm's inputs and what lies between.
    kept = 4 * channels * size if not inner else 2 * channels * size + 4 * inner * 4
    # Backward has a query's and a key's gradient for every head.
    working = 4 * (3 * channels + 2 * keys + 2 * inner)
    return _Cost(kept, inner * size, working, state=shape.state_bytes)


def _is_dense(config: PreTrainedConfig, number: int, kind: str) -> bool:
    """Whether a layer has no experts, even in a mixture."""
    if kinds := getattr(config, "mlp_layer_types", None):
        return kinds[number] == "dense"
    first = first_setting(config, "first_k_dense_replace") or 0
    listed = getattr(config, "mlp_only_layers", None) or ()
    return kind == "mlp" or number < first or number in listed


def _feed_forward(config: PreTrainedConfig, size: int, tensor: int, is_dense: bool) -> _Cost:
    hidden, kept, copies = _hidden(config), 0, 0
    inner = first_setting(config, "intermediate_size") or 4 * hidden
    dense = inner // _ranks_in(config, "mlp", tensor)
    if chosen := not is_dense and first_setting(config, "num_experts_per_tok", "top_k_experts"):
        # Each choice has the token's state, and its output before and after it is unsorted.
        inner = first_setting(config, "moe_intermediate_size") or inner
        shared = first_setting(config, *_SHARED_EXPERTS) or 0
        shared = shared or inner * (first_setting(config, "n_shared_experts") or 0)
        shared += dense if getattr(config, "enable_moe_block", False) else 0
        read = first_setting(config, "moe_latent_size") or hidden
        inner, copies = chosen * inner // tensor + shared, chosen * read // tensor
        experts = first_setting(config, "num_experts", "num_local_experts") or chosen
        kept = (3 * copies + hidden) * size + 4 * experts  # with the router's input and shares
    else:
        inner = dense
    names = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function")
    activation = next(filter(None, (getattr(config, name, None) for name in names)), "")
    tensors = architecture_of(config).activation_copies or _KEPT_BY_ACTIVATION.get(
        str(activation), 3
    )
    inputs = hidden * size * (tensor > 1 and not chosen)
    working = (3 * inner + 2 * copies) * size
    return _Cost(kept + tensors * inner * size + inputs, 2 * inner * size - inputs, working)


def _ranks_in(config: PreTrainedConfig, block: str, tensor: int) -> int:
    """Over how many ranks a block's activations are split. Some plans join them at once."""
    plan = getattr(config, "base_model_tp_plan", None) or {}
    is_joined = any(block in path and "gather" in style for path, style in plan.items())
    return 1 if is_joined else tensor
