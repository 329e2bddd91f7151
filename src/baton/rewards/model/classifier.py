"""The reward model's weights on a device: token ids in, logits out."""

import itertools
from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from baton.device.hardware import attention_kernels
from baton.records import TokenIds


class Row(NamedTuple):
    ids: TokenIds
    types: TokenIds = ()  # which text of a pair each token is of, for a model that is told


class Classifier:
    """Each row gets the logits that transformers gives it alone, but for rounding."""

    def __init__(self, model: PreTrainedModel, probe: Row) -> None:
        """`probe` is a short text, which shows whether the model can take padding."""
        self._model, self._config = model, model.config.get_text_config()
        pad_id = getattr(self._config, "pad_token_id", None)
        is_usable = pad_id is not None and 0 <= pad_id < getattr(self._config, "vocab_size", inf)
        self._pad_id = pad_id if is_usable else None
        model.config.return_dict = True
        self._config.use_cache = False
        self.takes_padding = self._ignores_padding(probe)

    def logits(self, rows: Sequence[Row]) -> list[list[float]]:
        batches = [rows] if self.takes_padding else [[row] for row in rows]
        return torch.cat([self._forward(batch) for batch in batches]).tolist()

    def _forward(self, rows: Sequence[Row], extra: int = 0) -> Tensor:
        """Padding goes on the right, where it moves no position."""
        width, pad_id = max(len(row.ids) for row in rows) + extra, self._pad_id
        # A decoder reads out the last token that is not its config's pad id, whatever the mask
        # says. One without such an id reads out the very last, so no row may end in the stand-in.
        if pad_id is None:
            ends = {row.ids[-1] for row in rows}
            pad_id = self._config.pad_token_id = next(i for i in itertools.count() if i not in ends)

        def padded(lists: Iterable[Sequence[int]], filler: int) -> Tensor:
            filled = [[*each, *[filler] * (width - len(each))] for each in lists]
            return torch.tensor(filled, device=self._model.device)

        inputs = {
            "input_ids": padded((row.ids for row in rows), pad_id),
            "attention_mask": padded(([1] * len(row.ids) for row in rows), 0),
        }
        if rows[0].types:
            inputs["token_type_ids"] = padded((row.types for row in rows), 0)
        with torch.no_grad(), attention_kernels():
            output = self._model(**inputs)
        return output.logits.float().reshape(len(rows), -1)

    def _ignores_padding(self, probe: Row) -> bool:
        """Not so where a model pools over all positions, or reads out the last."""
        # These positions are scaled by the batch's longest row, which no short probe would show.
        if "longrope" in str(getattr(self._config, "rope_parameters", "")):
            return False
        alone = self._forward([probe])
        try:
            padded = self._forward([probe, probe], extra=len(probe.ids))[:1]
        except ValueError:  # as from a model that takes no batch
            return False
        tolerance = 1e-4 if self._model.dtype == torch.float32 else 3e-2
        return bool((padded - alone).abs().max() <= tolerance * alone.abs().max().clamp(min=1))
