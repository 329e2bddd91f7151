"""What a model's weights take on one rank, from their shapes alone."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from baton.model import lora
from baton.model.layers import separate_layers
from baton.model.loading import CriticSource, ModelSource
from baton.parallel.mesh import ParallelSizes
from baton.parallel.plan import ShardingPlan, WeightSplit, shard_dim

Use = Literal["trained", "frozen", "adapted"]  # the last is frozen too, beneath an adapter


class _Weight(NamedTuple):
    shape: tuple[int, ...]
    split: WeightSplit
    use: Use

    def own(self, parallel: ParallelSizes, shard_size: int) -> tuple[int, int]:
        """The numbers that a rank keeps and gathers. FSDP2 pads the rows to equal shares."""
        shape, parts = list(self.shape or (1,)), getattr(parallel, self.split.axis)
        if self.split.dim is not None:
            shape[self.split.dim] = -(-shape[self.split.dim] // parts)
        shards = shard_size // parts
        dim = shard_dim(torch.Size(shape), shards)
        shape[dim] = -(-shape[dim] // shards)
        return math.prod(shape), math.prod(shape) * shards


_Unit = tuple[_Weight, ...]


class TransientBytes(NamedTuple):
    """The bytes of weights and gradients that a pass holds for a while, beside a rank's own."""

    at_head: int
    in_layers: int
    at_end: int  # when the activations are gone

    @property
    def most(self) -> int:
        """The most that is held beside activations."""
        return max(self.at_head, self.in_layers)


@dataclass(frozen=True, slots=True)
class Footprint:
    """A model's weights by the units that FSDP2 gathers, for their sizes in any layout."""

    config: PreTrainedConfig
    _layers: Counter[_Unit]
    _rest: _Unit
    _head: _Unit  # the part of the rest that gives logits; a critic has none

    @classmethod
    def of(cls, source: ModelSource, skeleton: PreTrainedModel) -> Self:
        # A split over one rank changes nothing, so this serves every layout.
        plan = ShardingPlan(skeleton, ParallelSizes(tensor=2, expert=2))
        adapted = {lora.weight_name(path): path for path in source.adapted_layers(skeleton)}
        layers = separate_layers(skeleton)
        places = {weight: n for n, layer in enumerate(layers) for weight in layer.parameters()}
        units: list[list[_Weight]] = [[] for _ in range(len(layers) + 1)]
        output, head = skeleton.get_output_embeddings(), []
        for name, tensor in skeleton.named_parameters():
            unit = units[places.get(tensor, -1)]
            use: Use = "trained" if source.trains_all and tensor.requires_grad else "frozen"
            if path := adapted.get(name):
                use = "adapted"
                shapes = lora.factor_shapes(lora.layer_shape(skeleton, path), source.lora_rank)
                for part, shape in shapes.items():
                    unit.append(_Weight(shape, plan.split(lora.factor_name(path, part)), "trained"))
            weight = _Weight(tuple(tensor.shape), plan.split(name), use)
            if tensor is getattr(output, "weight", None):
                if not isinstance(source, CriticSource):
                    head.append(weight)
                elif tensor is not skeleton.get_input_embeddings().weight:
                    continue
            unit.append(weight)
        rest = tuple(units.pop())
        return cls(source.config, Counter(map(tuple, units)), rest, tuple(head))

    @property
    def has_head(self) -> bool:
        return bool(self._head)

    @property
    def largest(self) -> int:
        """How many numbers the largest weight has."""
        return max(math.prod(w.shape) for unit in (*self._layers, self._rest) for w in unit)

    def kept(self, parallel: ParallelSizes, shard_size: int) -> Counter[Use]:
        """How many numbers the first rank has, of each use."""
        numbers: Counter[Use] = Counter()
        for unit, count in (*self._layers.items(), (self._rest, 1)):
            for weight in unit:
                numbers[weight.use] += count * weight.own(parallel, shard_size)[0]
        return numbers

    def passing(
        self, dtype: torch.dtype, parallel: ParallelSizes, shard_size: int, device: torch.device
    ) -> TransientBytes:
        size = dtype.itemsize

        def count(unit: _Unit, where: Callable[[_Weight], bool] = lambda _: True) -> _Count:
            owned = [(w.use == "trained", *w.own(parallel, shard_size)) for w in unit if where(w)]
            trained = [(kept, gathered) for is_trained, kept, gathered in owned if is_trained]
            return _Count(
                weights=size * sum(gathered for _, _, gathered in owned),
                gradients=sum(gathered for _, gathered in trained),
                own_gradients=sum(kept for kept, _ in trained),
            )

        # The head sums its chunks' gradients in float32.
        head = count(self._head).gradients
        if shard_size == 1:  # in float32, only experts' gradients are not added in place
            experts = max((count(u, _is_expert).gradients for u in self._layers), default=0)
            is_rounded = size < 4
            return TransientBytes(
                head * (4 + size) * is_rounded, (experts + head * is_rounded) * size, 0
            )

        def reducing(unit: _Count) -> int:
            """Gradients are copied to one float32 buffer, which gloo copies once more."""
            after = unit.gradients * (device.type == "cpu") + unit.own_gradients
            return 4 * unit.gradients + max(size * unit.gradients, 4 * after)

        def in_layer(layer: _Unit) -> int:
            is_apart = parallel.tensor * parallel.expert > 1 and any(map(_is_expert, layer))
            dense = count(layer, lambda weight: not (is_apart and _is_expert(weight)))
            experts = count(layer, lambda weight: is_apart and _is_expert(weight))
            # The next unit has been fetched, and the last one's buffer stays until this one's.
            working = 2 * dense.weights + (size + 4) * dense.gradients
            return max(
                working + max(2 * experts.weights, 4 * experts.gradients),
                2 * dense.weights + reducing(experts),
                dense.weights + reducing(dense),
            )

        rest = count(self._rest)
        return TransientBytes(
            at_head=rest.weights + head * (4 + size),
            in_layers=rest.weights + head * size + max(map(in_layer, self._layers), default=0),
            at_end=max(2 * rest.weights, reducing(rest)),
        )


class _Count(NamedTuple):
    """The sizes of the weights that FSDP2 gathers together."""

    weights: int  # bytes
    gradients: int  # numbers
    own_gradients: int


def _is_expert(weight: _Weight) -> bool:
    return weight.split.axis == "expert"
