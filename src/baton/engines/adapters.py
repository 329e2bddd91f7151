"""A LoRA adapter's way into an engine: as an adapter where it takes one, or else merged."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from baton.errors import SyncError
from baton.model import lora
from baton.model.handover import expected_in
from baton.model.loading import ModelSource
from baton.model.towers import is_within, towers

Named = list[tuple[str, Tensor]]


@dataclass(frozen=True, slots=True)
class AdapterLayout:
    """An adapter without its values."""

    rank: int
    alpha: float
    shapes: Mapping[str, tuple[int, int]]  # each adapted layer's outputs and inputs, by its name

    @classmethod
    def of(cls, source: ModelSource, skeleton: PreTrainedModel) -> Self | None:
        if not source.lora_rank:
            return None
        alpha = source.adapter.alpha if source.adapter else lora.new_alpha(source.settings)
        unreached = towers(skeleton)
        layers = [n for n in source.adapted_layers(skeleton) if not is_within(n, unreached)]
        shapes = {layer: lora.shape_of(skeleton.get_submodule(layer)) for layer in layers}
        return cls(source.lora_rank, alpha, shapes)

    def factor_shapes(self, layer: str) -> dict[str, tuple[int, int]]:
        rows, columns = self.shapes[layer]
        return {"A": (self.rank, columns), "B": (rows, self.rank)}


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
        self._factors: lora.Factors = {}
        for name, weight in expected_in(skeleton, dtype).items():
            layer, _, kind = name.rpartition(".")
            own = f"{layer}.base_layer.{kind}" if layer in layout.shapes else name
            self.expected[own], self._base_names[own] = weight, name
        self.base_weights = {n for n, t in self.expected.items() if isinstance(t, nn.Parameter)}
        for layer in layout.shapes:
            for part, shape in layout.factor_shapes(layer).items():
                own = f"{layer}.lora_{part}.default.weight"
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
            layer, _, kind = self._base_names[own].rpartition(".")
            if self.merges and kind == "weight" and layer in self._layout.shapes:
                tensor = self._merged(layer, tensor)
            base.append((self._base_names[own], tensor))
        return base

    def take_factors(self) -> lora.Factors:
        """Those that have come since the last call, and have not been merged."""
        factors, self._factors = self._factors, {}
        return factors

    def _merged(self, layer: str, weight: Tensor) -> Tensor:
        pair = self._factors.pop(layer, {})
        if len(pair) < 2:
            raise SyncError(f"{layer}.weight came before its adapter. Send the adapter first.")
        scale = self._layout.alpha / self._layout.rank
        is_transposed = isinstance(self._skeleton.get_submodule(layer), Conv1D)
        change = lora.weight_change(pair["A"], pair["B"], scale, is_transposed)
        return change.add_(weight).to(weight.dtype)
