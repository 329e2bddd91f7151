"""The weights of a frozen tower, which no hand-over brings, from the model's files."""

from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from baton.checkpoint.export.base import BaseReader, BaseRecord
from baton.engines.adapters import AdapterLayout, Named
from baton.errors import ConfigError
from baton.model import lora
from baton.model.files import LoadedNames
from baton.model.loading import ModelSource
from baton.model.towers import is_within, towers

_PART_BYTES = 2**28


class FrozenTower:
    """Reads them whenever an engine has lost them. `whole` is the class that the engine builds."""

    def __init__(
        self,
        source: ModelSource,
        whole: PreTrainedModel,
        dtype: torch.dtype,
        adapter: AdapterLayout | None,
    ) -> None:
        self._dtype, self._adapter, self._path = dtype, adapter, source.files.path
        reader = BaseReader(BaseRecord.of(source, ()))
        reader.hold()
        loaded, paths = LoadedNames(whole), towers(whole)
        self._weights = {
            name: (place.name.removesuffix(".weight"), weight)
            for weights in reader.weights(dtype).values()
            for name, weight in weights.items()
            if (place := loaded(name)) and is_within(place.name, paths)
        }

    def parts(self) -> Iterator[Named]:
        """Under their names in the files, with any factors of a given adapter merged in."""
        part: Named = []
        for name in self._weights:
            part.append((name, self._read(name)))
            if sum(values.nbytes for _, values in part) >= _PART_BYTES:
                yield part
                part = []
        if part:
            yield part

    def _read(self, name: str) -> Tensor:
        layer, weight = self._weights[name]
        try:
            values = weight.read(weight.cast(self._dtype).dtype)
        except OSError as error:
            raise ConfigError(f"Cannot read the tower of {self._path}: {error}.") from None
        if self._adapter and (pair := self._adapter.frozen.get(layer)):
            scale = self._adapter.alpha / self._adapter.rank
            values.copy_(lora.weight_change(pair["A"], pair["B"], scale, False).add_(values))
        return values
