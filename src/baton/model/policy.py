"""A transformers model, as the learner and the sampler both use it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from baton.attention import Kernels, LayerShape
from baton.device.hardware import Tuning, tuning
from baton.device.kernels import attention_kernels, use_exact_convolutions
from baton.device.memory import upload
from baton.errors import ConfigError
from baton.model.architectures import NOT_CAUSAL, logit_transform, why_not_fast
from baton.model.attention import AttentionMetadata
from baton.model.batched_cost import BatchedCost
from baton.model.batched_path import expert_without_gradient, try_own_scans, why_not_batched
from baton.model.branching import find_branching
from baton.model.cost import TokenCost
from baton.model.elementwise import fuse_layers, has_compiled_kernels
from baton.model.fast_path import last_states, try_fast_path
from baton.model.head import LMHead, OwnHead
from baton.model.image_encoder import ImageEncoder
from baton.model.linear import Linear, use_fast_layers
from baton.model.loading import ModelSource
from baton.model.own_scans import speed_up_scans
from baton.model.routing import routes_in_batches, watch_routers
from baton.model.split import Split, find_split

logger = logging.getLogger(__name__)

ReadOutputs = Callable[[Tensor, Tensor], tuple[Tensor, ...]]  # from states and their target ids


class Policy:
    """A model on the first path that is exact for it: fast, batched, or plain."""

    is_sharded = False
    spread: Any = None  # a sharded one's `ShardedParams`
    gathered_bytes = 0  # what a backward pass holds beside weights, gradients and activations

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        fast: bool = True,
        batched: bool = True,
        key: str = "model.path",
        kernels: str = "auto",
        source: ModelSource | None = None,
    ) -> None:
        """`model` may be a critic. `fast` and `batched` allow paths. Errors speak of `key`.

        It takes images only with the `source` that it was loaded from.
        """
        self.model = model.eval()  # for good: dropout would make two passes differ
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.tuning: Tuning = tuning(self.device)
        self.vocab_size: int = model.config.get_text_config(decoder=True).vocab_size
        self.is_critic = model.get_output_embeddings() is None and any(
            hasattr(model, name) for name in ("score", "classifier")
        )
        use_exact_convolutions(self.device, self.dtype)
        self._check_causal(key)
        self.kernels = Kernels(kernels, self.device, ())
        layers: dict[LayerShape, None] = {}
        reason = (why_not_fast(model.config) or try_fast_path(self, layers)) if fast else None
        self.fast = fast and reason is None
        self.kernels = replace(self.kernels, layers=tuple(layers))
        if self.fast:
            self.kernels.trees  # noqa: B018  # they are checked now, and not within a step
            fuse_layers(model, self.kernels)
        self._has_own_scans = not self.fast and try_own_scans(self)
        self.split: Split | None = None if self.fast else find_split(self)
        refusal = why_not_batched(self) if batched and not self.fast else None
        self.path: Literal["fast", "batched", "plain"] = (
            "fast" if self.fast else "batched" if batched and not refusal else "plain"
        )
        self.reason = refusal or reason  # why it is not on a faster path
        if refusal:
            logger.warning("Taking the plain path, one sequence at a time and slow: %s.", refusal)
        elif reason:
            logger.info("Taking the %s path: %s.", self.path, reason)
        self.untrainable_expert = None if self.fast else expert_without_gradient(self)
        self.speed_up()
        self.branching = find_branching(self) if self.path == "batched" else None
        self.cost = TokenCost.of(model.config, self.dtype, self.fast)
        self.batched_cost = BatchedCost(model, self.dtype, self.kernels)  # off the fast path
        is_watched = self.fast or (self.path == "batched" and routes_in_batches(model))
        self.routers = watch_routers(model) if is_watched else None
        self.encoder: Any = source and ImageEncoder(source, model, self.dtype, is_sharded=False)

    def forget_images(self) -> None:
        if self.encoder:
            self.encoder.clear()

    def speed_up(self) -> None:
        """Give a model off the fast path the faster layers that suit it. It may be called again."""
        if self._has_own_scans:
            speed_up_scans(self.model, self.kernels)
        if self.path == "batched":
            use_fast_layers(self.model, sparse=False)
            is_compiled = self.dtype == torch.float32 and has_compiled_kernels(self.kernels)
            for layer in self.model.modules():
                if isinstance(layer, Linear):
                    layer.is_compiled = is_compiled

    @property
    def head(self) -> LMHead:
        layer = self.model.get_output_embeddings()
        transform = logit_transform(self.model.config)
        is_compiled = has_compiled_kernels(self.kernels)
        return LMHead(layer.weight, layer.bias, *transform, is_compiled=is_compiled)

    @property
    def chunked_head(self) -> LMHead | OwnHead:
        """The head on any path. `head` is the fast path's."""
        if not self.split:
            return self.head
        return self.split.head(self.model, has_compiled_kernels(self.kernels))

    def hidden(self, tokens: Tensor, positions: Tensor, metadata: AttentionMetadata) -> Tensor:
        """The fast path: from ids and positions, [tokens], to last states, [tokens, hidden]."""
        if metadata.images:
            positions = metadata.images.positions(positions)
        return last_states(self.model, tokens, positions, metadata).squeeze(0)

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

    def plain_logits(self, tokens: Sequence[int]) -> Tensor:
        """For probes: transformers' own logits for one short sequence, [tokens, vocabulary]."""
        return self._plain(self.model, tokens).logits.squeeze(0)

    def compared(self, tokens: Sequence[int]) -> Tensor:
        """What probes look at. A new critic's values are all 0, so its states stand in for them."""
        if self.is_critic:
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
        return self.gap(first, second) < (1e-4 if self.dtype == torch.float32 else 0.25)

    def gap(self, first: Tensor, second: Tensor) -> float:
        """The mean difference between the log-probabilities that two sets of logits give."""
        gap = (first.float().log_softmax(-1) - second.float().log_softmax(-1)).abs()
        # Both sides may rule a token out, and the difference of two infinities is NaN.
        return gap.masked_fill(first.isneginf() & second.isneginf(), 0).mean().item()

    @torch.no_grad()
    def _check_causal(self, key: str) -> None:
        logits = self.compared(self.probe(3, 11))
        if logits.isnan().any():
            raise ConfigError(
                f"The model at {key} gives NaN before any training. Its weights are damaged."
            )
        other = self.compared(self.probe(5, 2, 9))
        if self.model.config.model_type in NOT_CAUSAL or not self.agree(logits[:2], other[:2]):
            raise ConfigError(
                f"The model at {key} ({type(self.model).__name__}) lets a token see later "
                "ones, so it cannot be trained to generate. Name a causal language model."
            )
