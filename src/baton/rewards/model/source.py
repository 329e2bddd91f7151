"""Read a sequence classifier from a folder or the Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from baton.device.hardware import is_out_of_memory
from baton.errors import ConfigError

_FIX = "Name a trained sequence classifier, which AutoModelForSequenceClassification loads whole."


@dataclass(frozen=True, slots=True)
class ClassifierSource:
    path: str
    trust_remote_code: bool

    def config(self) -> PreTrainedConfig:
        path = self.path
        is_local = Path(path).is_absolute() or path.startswith((".", "~"))
        if is_local and not (Path(path) / "config.json").exists():
            raise ConfigError(
                f"reward_model.path is {path}, but there is no config.json there. Name a folder "
                "that save_pretrained wrote, or a model on the Hub. On a cluster, every node needs "
                "it at that path."
            )
        with self._reading("config"):
            config = AutoConfig.from_pretrained(path, trust_remote_code=self.trust_remote_code)
        classes = [*(config.architectures or ()), *(getattr(config, "auto_map", None) or ())]
        if config.architectures and not any("SequenceClassification" in name for name in classes):
            raise ConfigError(f"reward_model.path is {path}, which is a {classes[0]}. {_FIX}")
        return config

    def tokenizer(self) -> PreTrainedTokenizerBase:
        with self._reading("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(
                self.path, trust_remote_code=self.trust_remote_code
            )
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
        config = self.config()
        with self._reading("weights"):
            model, report = AutoModelForSequenceClassification.from_pretrained(
                self.path,
                config=config,
                dtype=dtype,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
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
            if is_out_of_memory(error):
                raise
            cause = " ".join(str(error).split())[:600]
            hint = " Set model.trust_remote_code=true to run it." if "custom code" in cause else ""
            raise ConfigError(
                f"Cannot load the {part} of reward_model.path={self.path}. Check that it is an "
                f"existing folder or Hub name of a sequence classifier.{hint}\n"
                f"{type(error).__name__}: {cause}"
            ) from error
