"""Read a model and its tokenizer from a folder or the Hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from baton.config import ModelConfig
from baton.errors import ConfigError, TrainingError


@dataclass(frozen=True, slots=True)
class ModelSource:
    """All of a model but its weights."""

    settings: ModelConfig
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    token_count: int
    stop_ids: frozenset[int]

    @classmethod
    def open(cls, settings: ModelConfig) -> Self:
        path, trust = settings.path, settings.trust_remote_code
        is_local = Path(path).is_absolute() or path.startswith((".", "~"))
        if is_local and not (Path(path) / "config.json").exists():
            raise ConfigError(
                f"model.path is {path}, but there is no config.json there. Name a folder that "
                "save_pretrained wrote, or a model on the Hub. On a cluster, every node needs it "
                "at that path."
            )
        with _reading("config", path):
            config = AutoConfig.from_pretrained(path, trust_remote_code=trust)
        if getattr(config, "quantization_config", None):
            raise ConfigError(
                f"model.path is {path}, whose weights are quantized and cannot be trained. Name "
                "the unquantized model."
            )
        with _reading("tokenizer", path):
            tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust)
            if not tokenizer.encode("a", add_special_tokens=False):
                raise ValueError("It has no vocabulary; save the tokenizer beside the model.")
        # The generation config gives its end-of-sequence ids and nothing else.
        holders = [tokenizer, config, config.get_text_config(decoder=True)]
        with _reading("generation config", path):
            # A model need not have one, but a damaged one must not pass for none.
            if cached_file(
                path, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False
            ):
                holders.append(GenerationConfig.from_pretrained(path))
        stop_ids: set[int] = set()
        for holder in holders:
            ids = getattr(holder, "eos_token_id", None)
            stop_ids.update([ids] if isinstance(ids, int) else ids or [])
        token_count = max(tokenizer.get_vocab().values()) + 1
        return cls(settings, config, tokenizer, token_count, frozenset(stop_ids))

    def decode(self, ids: Sequence[int]) -> str:
        """Text as it was generated. A spare row of the embedding has none."""
        known = [token for token in ids if token < self.token_count]
        return self.tokenizer.decode(known, clean_up_tokenization_spaces=False)

    def skeleton(self) -> PreTrainedModel:
        """The model without memory behind it, for its shapes."""
        with _reading("architecture", self.settings.path), torch.device("meta"):
            return AutoModelForCausalLM.from_config(
                self.config, trust_remote_code=self.settings.trust_remote_code
            )

    def load(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        path = self.settings.path
        with _reading("weights", path):
            model, report = AutoModelForCausalLM.from_pretrained(
                path,
                dtype=dtype,
                trust_remote_code=self.settings.trust_remote_code,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise ConfigError(
                f"model.path is {path}, which lacks {len(missing)} of the weights of "
                f"{type(model).__name__}, such as {missing[0]}. They would start out random. Name "
                "a whole causal language model."
            )
        model.config.return_dict = True
        return model.to(device)

    def is_rounded_by(self, dtype: torch.dtype) -> bool:
        return dtype not in (torch.float32, self.config.dtype)

    def exact_weights(self, dtype: torch.dtype) -> dict[str, Tensor] | None:
        """The float32 weights by name, if loading in `dtype` has rounded the stored ones."""
        if not self.is_rounded_by(dtype):
            return None
        return dict(self.load(torch.float32, torch.device("cpu")).named_parameters())

    def export(self, model: PreTrainedModel, folder: Path) -> None:
        """Write the files for `from_pretrained`."""
        generation = model.generation_config
        # transformers loads generation configs that it refuses to save, such as a temperature
        # without do_sample. That must not cost a finished run its weights.
        model.generation_config = GenerationConfig()
        try:
            model.save_pretrained(folder)
            generation.to_json_file(folder / GENERATION_CONFIG_NAME)
            self.tokenizer.save_pretrained(folder)
        except (OSError, SafetensorError) as error:
            raise TrainingError(f"Cannot write the model to {folder}: {error}") from error
        finally:
            model.generation_config = generation


@contextmanager
def _reading(part: str, path: str) -> Iterator[Any]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each file format and the Hub have error types of their own
        cause = " ".join(str(error).split())[:600]
        hint = " Set model.trust_remote_code=true to run it." if "custom code" in cause else ""
        raise ConfigError(
            f"Cannot load the {part} of model.path={path}. Check that it is an existing folder "
            f"or Hub name of a causal language model.{hint}\n{type(error).__name__}: {cause}"
        ) from error
