"""A reward model's weights: load a sequence classifier, batch its inputs, and run it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from baton.device.kernels import attention_kernels
from baton.device.memory import is_out_of_memory
from baton.errors import ConfigError
from baton.model.files import ModelFiles, commit_of
from baton.model.pretrained import from_pretrained, read_config, read_tokenizer
from baton.model.quantized import Quantization
from baton.records import TokenIds

_KEY = "reward_model.path"
_FIX = "Name a trained sequence classifier, which AutoModelForSequenceClassification loads whole."


@dataclass(frozen=True, slots=True)
class ClassifierSource:
    """A sequence classifier's folder or Hub name, from which its parts are read."""

    path: str
    trust_remote_code: bool

    def config(self) -> PreTrainedConfig:
        return self._stored()[1]

    def _stored(self) -> tuple[ModelFiles, PreTrainedConfig, Quantization | None]:
        path = self.path
        is_local = Path(path).is_absolute() or path.startswith((".", "~"))
        if is_local and not (Path(path) / "config.json").exists():
            raise ConfigError(
                f"reward_model.path is {path}, but there is no config.json there. Name a folder "
                "that save_pretrained wrote, or a model on the Hub. On a cluster, every node needs "
                "it at that path."
            )
        with self._reading("config"):
            files = ModelFiles(path, commit_of(path))
            config, quantization = read_config(files, self.trust_remote_code, _KEY)
        classes = [*(config.architectures or ()), *(getattr(config, "auto_map", None) or ())]
        if config.architectures and not any("SequenceClassification" in name for name in classes):
            raise ConfigError(f"reward_model.path is {path}, which is a {classes[0]}. {_FIX}")
        return files, config, quantization

    def tokenizer(self) -> PreTrainedTokenizerBase:
        with self._reading("tokenizer"):
            tokenizer = read_tokenizer(self.path, self.trust_remote_code)
            if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
                raise ValueError("It has no vocabulary; save the tokenizer beside the model.")
        return tokenizer

    def parameters(self) -> int:
        config = self.config()
        with self._reading("architecture"), torch.device("meta"):
            skeleton = AutoModelForSequenceClassification.from_config(
                config, trust_remote_code=self.trust_remote_code
            )
        return sum(weight.numel() for weight in skeleton.parameters())

    def load(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        stored, kind = self._stored(), AutoModelForSequenceClassification
        with self._reading("weights"):
            model, lacking = from_pretrained(
                kind, *stored, _KEY, dtype=dtype, trust_remote_code=self.trust_remote_code
            )
        if missing := sorted(lacking):
            raise ConfigError(
                f"reward_model.path is {self.path}, which lacks {len(missing)} of the weights of "
                f"{type(model).__name__}, such as {missing[0]}. The reward would be random. {_FIX}"
            )
        return model.requires_grad_(False).to(device)

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each file format and the Hub have error types of their own
            if isinstance(error, ConfigError) or is_out_of_memory(error):
                raise
            cause = " ".join(str(error).split())[:600]
            hint = " Set model.trust_remote_code=true to run it." if "custom code" in cause else ""
            raise ConfigError(
                f"Cannot load the {part} of reward_model.path={self.path}. Check that it is an "
                f"existing folder or Hub name of a sequence classifier.{hint}\n"
                f"{type(error).__name__}: {cause}"
            ) from error


class ClassifierInput(NamedTuple):
    """One tokenized text."""

    ids: TokenIds
    types: TokenIds = ()  # which text of a pair each token is of, for a model that is told


class Classifier:
    """A sequence classifier on its device: token ids in, logits out.

    Each row gets the logits that transformers gives it alone, but for rounding.
    """

    def __init__(self, model: PreTrainedModel, probe: ClassifierInput) -> None:
        """`probe` is a short text, which shows whether the model can take padding."""
        self._model, self._config = model, model.config.get_text_config()
        pad_id = getattr(self._config, "pad_token_id", None)
        is_usable = pad_id is not None and 0 <= pad_id < getattr(self._config, "vocab_size", inf)
        self._pad_id = pad_id if is_usable else None
        model.config.return_dict = True
        self._config.use_cache = False
        self.takes_padding = self._ignores_padding(probe)

    def logits(self, rows: Sequence[ClassifierInput]) -> list[list[float]]:
        batches = [rows] if self.takes_padding else [[row] for row in rows]
        return torch.cat([self._forward(batch) for batch in batches]).tolist()

    def _forward(self, rows: Sequence[ClassifierInput], extra: int = 0) -> Tensor:
        """Logits [rows, labels]. Padding goes on the right, where it moves no position."""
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

    def _ignores_padding(self, probe: ClassifierInput) -> bool:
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


def share_batches(lengths: Sequence[int], tokens: int, ranks: int) -> list[list[list[int]]]:
    """Each rank's batches of row numbers. The number of ranks never changes a batch.

    With padding, a batch has at most `tokens`, or one row.
    """
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    shares: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads, first = [0] * ranks, 0
    while first < len(order):
        width = lengths[order[first]]
        batch = order[first : first + max(tokens // width, 1)]
        batch = [row for row in batch if 2 * lengths[row] >= width]  # or it is mostly padding
        rank = loads.index(min(loads))
        shares[rank].append(batch)
        loads[rank] += width * len(batch)
        first += len(batch)
    return shares
