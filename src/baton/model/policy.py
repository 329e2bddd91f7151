"""A transformers model, as the learner and the sampler both use it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from baton.attention import Kernels, LayerShape, Scoring
from baton.attention.tiles import TiledTree
from baton.device.hardware import Tuning, tuning
from baton.device.kernels import attention_kernels
from baton.device.memory import upload
from baton.errors import ConfigError
from baton.model.architectures import (
    NOT_CAUSAL,
    TokenCost,
    is_experts,
    logit_transform,
    why_not_fast,
)
from baton.model.attention import IMPLEMENTATION, AttentionMetadata
from baton.model.elementwise import fuse_layers, has_compiled_kernels
from baton.model.head import LMHead
from baton.model.linear import use_fast_layers
from baton.model.prefix_tree import prefix_tree

logger = logging.getLogger(__name__)

ROUTE_DTYPE = torch.int16  # of stored choices of experts, where -1 is "not known"
ReadOutputs = Callable[[Tensor, Tensor], tuple[Tensor, ...]]  # from states and their target ids


class Policy:
    """A model on the fast path where that is exact, or else run a sequence at a time."""

    is_sharded = False
    spread: Any = None  # a sharded one's `ShardedParams`
    gathered_bytes = 0  # what a backward pass holds beside weights, gradients and activations

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        fast: bool = True,
        key: str = "model.path",
        kernels: str = "auto",
    ) -> None:
        """`model` may be a critic. Errors speak of the setting `key`."""
        self.model = model.eval()  # for good: dropout would make two passes differ
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.tuning: Tuning = tuning(self.device)
        self.vocab_size: int = model.config.get_text_config(decoder=True).vocab_size
        self._is_critic = model.get_output_embeddings() is None
        self._check_causal(key)
        self.kernels = Kernels(kernels, self.device, ())
        layers: dict[LayerShape, None] = {}
        reason = (why_not_fast(model.config) or self._try_fast_path(layers)) if fast else None
        self.fast = fast and reason is None
        self.kernels = replace(self.kernels, layers=tuple(layers))
        if self.fast:
            self.kernels.trees  # noqa: B018  # they are checked now, and not within a step
            fuse_layers(model, self.kernels)
        if reason:
            logger.warning("Taking the plain path, which is exact but slow: %s.", reason)
        self.cost = TokenCost.of(model.config, self.dtype, self.fast)
        self.routers = watch_routers(model) if self.fast else None

    @property
    def head(self) -> LMHead:
        layer = self.model.get_output_embeddings()
        transform = logit_transform(self.model.config)
        is_compiled = has_compiled_kernels(self.kernels)
        return LMHead(layer.weight, layer.bias, *transform, is_compiled=is_compiled)

    def hidden(self, tokens: Tensor, positions: Tensor, metadata: AttentionMetadata) -> Tensor:
        """The fast path: from ids and positions, [tokens], to last states, [tokens, hidden]."""
        return self._last_states(tokens, positions, metadata).squeeze(0)

    def read(
        self, read: ReadOutputs, states: Tensor, tokens: int, rows: np.ndarray, targets: Tensor
    ) -> tuple[Tensor, ...]:
        """Apply `read` to `rows` of what `hidden` gave for so many tokens, with their `targets`."""
        return read(states.index_select(0, upload(rows, self.device)), targets)

    def own_rows(self, rows: Tensor, padding: int) -> Tensor:
        """The part of a pass's `rows`, [tokens, ...], that this rank's layers see."""
        return rows

    def whole_weight(self, name: str, own: Tensor) -> Tensor:
        """A weight or its moments in their full shape, on the memory that this rank has."""
        return self.spread.whole(name, own) if self.spread else own

    @property
    def whole(self) -> "Policy":
        """The policy that samples. Only a sharded one needs another, and the next six methods."""
        return self

    def make_room(self) -> None:
        """Give `whole` memory, for a hand-over to fill."""

    def gather(self) -> None:
        """Give `whole` the present weights."""

    def scatter(self) -> None:
        """Free the memory of `whole`."""

    def gathered(self, name: str, own: Tensor) -> Tensor:
        """All of a weight. Every rank asks, with its own part."""
        return own

    def settle(self) -> None:
        """Reshard the weights, as passes have ended and the optimizer may change them."""

    def reset_passes(self) -> None:
        """Forget any pass that an error has cut short."""

    def _last_states(
        self, tokens: Tensor, positions: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        with attention_kernels():
            output = self.model.base_model(
                input_ids=tokens[None],
                position_ids=positions[None],
                # With none, transformers would search the positions for sequence boundaries.
                attention_mask=torch.ones_like(tokens, dtype=torch.bool)[None],
                use_cache=False,
                baton_metadata=metadata,
            )
        return output.last_hidden_state

    def plain_logits(self, tokens: Sequence[int]) -> Tensor:
        """The plain path: transformers' own logits for one sequence, [tokens, vocabulary]."""
        return self._plain(self.model, tokens).logits.squeeze(0)

    def _compared(self, tokens: Sequence[int]) -> Tensor:
        """What probes look at. A new critic's values are all 0, so its states stand in for them."""
        if self._is_critic:
            return self._plain(self.model.base_model, tokens).last_hidden_state.squeeze(0)
        return self.plain_logits(tokens)

    def _plain(self, model: nn.Module, tokens: Sequence[int]) -> Any:
        ids = upload([tokens], self.device)
        # Without a mask, some models would guess one from the padding id.
        with attention_kernels():
            return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)

    def probe(self, *tail: int) -> tuple[int, ...]:
        """A short sequence of valid ids, for comparing two ways to the same logits."""
        return tuple((self.vocab_size // 2 + offset) % self.vocab_size for offset in (0, 7, *tail))

    def agree(self, first: Tensor, second: Tensor) -> bool:
        """Whether two sets of logits differ by no more than rounding."""
        gap = (first.float().log_softmax(-1) - second.float().log_softmax(-1)).abs()
        # Both sides may rule a token out, and the difference of two infinities is NaN.
        gap = gap.masked_fill(first.isneginf() & second.isneginf(), 0)
        return bool(gap.mean() < (1e-4 if self.dtype == torch.float32 else 0.25))

    @torch.no_grad()
    def _check_causal(self, key: str) -> None:
        logits = self._compared(self.probe(3, 11))
        if logits.isnan().any():
            raise ConfigError(
                f"The model at {key} gives NaN before any training. Its weights are damaged."
            )
        other = self._compared(self.probe(5, 2, 9))
        if self.model.config.model_type in NOT_CAUSAL or not self.agree(logits[:2], other[:2]):
            raise ConfigError(
                f"The model at {key} ({type(self.model).__name__}) lets a token see later "
                "ones, so it cannot be trained to generate. Name a causal language model."
            )

    @torch.no_grad()
    def _try_fast_path(self, layers: dict[LayerShape, None]) -> str | None:
        """Switch to the fast path if it gives transformers' logits. Otherwise say why not.

        `layers` gets each kind of attention layer that the probe meets.
        """
        sequences = [self.probe(3, 11, 4), self.probe(5, 2)]
        expected = torch.cat([self._compared(sequence) for sequence in sequences])
        plain = self.model.config._attn_implementation
        self.model.set_attn_implementation(IMPLEMENTATION)
        tree = prefix_tree(sequences, self.device)
        reference = TiledTree(tree.runs, self.device)

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            _, key_heads, size = key.shape
            layers[LayerShape(query.shape[1], key_heads, size, query.dtype, scoring)] = None
            return reference(query, key, value, scoring)

        try:
            logits = self.hidden(tree.tokens, tree.positions, AttentionMetadata(attend))
            logits = logits if self._is_critic else self.head.logits(logits)
            found = torch.cat([logits[torch.as_tensor(n, device=self.device)] for n in tree.nodes])
            reason = None if self.agree(found, expected) else "the fast path gave other logits"
        except (TypeError, AttributeError, RuntimeError) as error:
            reason = f"the fast path failed with {error!r}"
        if reason:
            self.model.set_attn_implementation(plain)
        else:
            use_fast_layers(self.model)
        return reason


def watch_routers(model: Any) -> tuple[int, int] | None:
    """Have each pass's `AttentionMetadata.route` called. Returns the number of routers, and k."""
    paths = [path for path, module in model.named_modules() if is_experts(path, module)]
    # Mixtral's config has no such switch, and always normalises.
    normalises = getattr(model.config, "norm_topk_prob", True)
    for number, path in enumerate(paths):
        block = path.rpartition(".")[0]
        layer, hook = model.get_submodule(block.rpartition(".")[0]), _RouterHook(number, normalises)
        # Attention is the last to get the pass's metadata, also when a layer is recomputed.
        layer.self_attn.register_forward_pre_hook(hook.take_metadata, with_kwargs=True)
        model.get_submodule(block).gate.register_forward_hook(hook.after_router)
    return (len(paths), model.config.num_experts_per_tok) if paths else None


class _RouterHook:
    """Shows a router's choice of experts to the pass's `Route`, which may replace it."""

    def __init__(self, number: int, normalises: bool) -> None:
        self._number, self._normalises = number, normalises
        self._route: Callable[[Tensor], Tensor] | None = None

    def take_metadata(self, _: nn.Module, __: Any, keywords: dict[str, Any]) -> None:
        route = getattr(keywords.get("baton_metadata"), "route", None)
        self._route = route and partial(route, self._number)

    def after_router(self, _: nn.Module, __: Any, output: Any) -> Any:
        (logits, weights, own), route, self._route = output, self._route, None
        if route is None or (choices := route(own)) is own:
            return output
        # Only the choice is replayed. The weights are this router's, and so carry its gradient.
        shares = logits.float().softmax(-1).gather(1, choices)
        shares = shares / shares.sum(-1, keepdim=True) if self._normalises else shares
        return logits, shares.to(weights.dtype), choices
