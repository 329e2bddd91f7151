"""A LoRA adapter's way into an engine: as an adapter where it takes one, or else merged."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from baton.errors import SyncError
from baton.model import lora
from baton.model.handover import expected_in
from baton.model.loading import ModelSource
from baton.model.towers import frozen_towers, is_within

Named = list[tuple[str, Tensor]]


@dataclass(frozen=True, slots=True)
class AdapterLayout:
    """An adapter without the values that hand-overs bring."""

    rank: int
    alpha: float
    shapes: Mapping[str, tuple[int, ...]]  # each adapted layer's `layer_shape`, by its name
    frozen: lora.Factors = field(default_factory=dict)  # a given adapter's, in a frozen tower

    @classmethod
    def of(cls, source: ModelSource, skeleton: PreTrainedModel) -> Self | None:
        if not source.lora_rank:
            return None
        alpha = source.adapter.alpha if source.adapter else lora.new_alpha(source.settings)
        layers, apart = source.adapted_layers(skeleton), frozen_towers(skeleton)
        shapes = {n: lora.layer_shape(skeleton, n) for n in layers if not is_within(n, apart)}
        given = lora.read_factors(skeleton, source.adapter, source.key) if source.adapter else {}
        frozen = {layer: pair for layer, pair in given.items() if layer not in shapes}
        return cls(source.lora_rank, alpha, shapes, frozen)

    def factor_shapes(self, layer: str) -> dict[str, tuple[int, ...]]:
        return lora.factor_shapes(self.shapes[layer], self.rank)


class AdapterSplitter:
    """Sorts the tensors of a learner with an adapter into its factors and the base's weights.

    The factors must come first. With `merges`, each is added to its weight as that passes.
    """

    def __init__(
        self, skeleton: PreTrainedModel, layout: AdapterLayout, dtype: torch.dtype, *, merges: bool
    ) -> None:
        self.merges = merges
        self.expected: dict[str, Tensor] = {}  # without memory, by the learner's names
        self._base_names: dict[str, str] = {}  # the engine's, by the learner's
        self._skeleton, self._layout = skeleton, layout
        self._places: dict[str, tuple[str, str]] = {}  # each factor's layer and part
        self._adapted = {lora.weight_name(layer): layer for layer in layout.shapes}
        self._factors: lora.Factors = {}
        for name, weight in expected_in(skeleton, dtype).items():
            layer, _, kind = name.rpartition(".")
            own = f"{layer}.base_layer.{kind}" if layer in layout.shapes else name
            self.expected[own], self._base_names[own] = weight, name
        self.base_weights = {n for n, t in self.expected.items() if isinstance(t, nn.Parameter)}
        for layer in layout.shapes:
            for part, shape in layout.factor_shapes(layer).items():
                own = lora.factor_name(layer, part)
                self.expected[own] = torch.empty(shape, dtype=dtype, device="meta")
                self._places[own] = layer, part

    def split(self, weights: Iterable[tuple[str, Tensor]]) -> Named:
        """Keep the factors, and return the other tensors under the engine's names."""
        base = []
        for own, tensor in weights:
            if own in self._places:
                layer, part = self._places[own]
                self._factors.setdefault(layer, {})[part] = tensor.clone()
                continue
            name = self._base_names[own]
            if self.merges and name in self._adapted:
                tensor = self._merged(self._adapted[name], tensor)
            base.append((name, tensor))
        return base

    def take_factors(self) -> lora.Factors:
        """Those that have come since the last call, and have not been merged."""
        factors, self._factors = self._factors, {}
        return factors

    def _merged(self, layer: str, weight: Tensor) -> Tensor:
        pair = self._factors.pop(layer, {})
        if len(pair) < 2:
            raise SyncError(
                f"The weight of {layer} came before its adapter. Send the adapter first."
            )
        scale = self._layout.alpha / self._layout.rank
        is_transposed, merged = lora.is_transposed(self._skeleton, layer), torch.empty_like(weight)
        # One expert at a time, as all of a layer's may not fit in float32.
        stacks = (
            each.view(-1, *each.shape[-2:]) for each in (merged, weight, pair["A"], pair["B"])
        )
        for into, own, down, up in zip(*stacks, strict=True):
            into.copy_(lora.weight_change(down, up, scale, is_transposed).add_(own))
        return merged
