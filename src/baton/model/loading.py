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

import baton.model.lora as lora
from baton.config import ModelConfig
from baton.config.models import check_model_folder, is_local
from baton.errors import ConfigError, TrainingError


@dataclass(frozen=True, slots=True)
class ModelSource:
    """All of a model but its weights."""

    settings: ModelConfig
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    token_count: int
    stop_ids: frozenset[int]
    key: str = "model.path"  # the setting that errors speak of
    is_frozen: bool = False

    @classmethod
    def open(
        cls, settings: ModelConfig, *, key: str = "model.path", is_frozen: bool = False
    ) -> Self:
        path, trust = settings.path, settings.trust_remote_code
        if is_local(path) and (Path(path) / lora.ADAPTER_CONFIG).exists():
            raise _holds_adapter(key, path)
        check_model_folder(key, path)
        with _reading("config", key, path):
            config = AutoConfig.from_pretrained(path, trust_remote_code=trust)
        if getattr(config, "quantization_config", None):
            raise ConfigError(
                f"{key} is {path}, whose weights are quantized, which baton cannot run. Name "
                "the unquantized model."
            )
        with _reading("tokenizer", key, path):
            tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust)
            if not tokenizer.encode("a", add_special_tokens=False):
                raise ValueError("It has no vocabulary; save the tokenizer beside the model.")
        # The generation config gives its end-of-sequence ids and nothing else.
        holders = [tokenizer, config, config.get_text_config(decoder=True)]
        with _reading("generation config", key, path):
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
        return cls(settings, config, tokenizer, token_count, frozenset(stop_ids), key, is_frozen)

    @property
    def trains_all(self) -> bool:
        return not (self.is_frozen or self.settings.lora_rank)

    def decode(self, ids: Sequence[int]) -> str:
        """Text as it was generated. A spare row of the embedding has none."""
        known = [token for token in ids if token < self.token_count]
        return self.tokenizer.decode(known, clean_up_tokenization_spaces=False)

    def decode_following(self, ids: Sequence[int]) -> str:
        """The text that `ids` add to others. At a text's start, some tokenizers drop a space."""
        lead = self.tokenizer.encode("a", add_special_tokens=False)
        return self.decode([*lead, *ids]).removeprefix(self.decode(lead))

    def skeleton(self) -> PreTrainedModel:
        """The model without memory behind it, for its shapes. It has no adapter."""
        with _reading("architecture", self.key, self.settings.path), torch.device("meta"):
            return AutoModelForCausalLM.from_config(
                self.config, trust_remote_code=self.settings.trust_remote_code
            )

    def load(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        key, path = self.key, self.settings.path
        with _reading("weights", key, path):
            model, lacking = self._read(dtype)
        if lora.has_adapter(model):  # transformers has found one on the Hub, and frozen the rest
            raise _holds_adapter(key, path)
        if missing := sorted(lacking):
            raise ConfigError(
                f"{key} is {path}, which lacks {len(missing)} of the weights of "
                f"{type(model).__name__}, such as {missing[0]}. They would start out random. Name "
                "a whole causal language model."
            )
        model.config.return_dict = True
        if model.config.model_type == "rwkv":
            model.config.rescale_every = 0  # or its first pass would divide its weights in place
        if self.is_frozen:
            model.requires_grad_(False)
        elif self.settings.lora_rank:
            lora.add_adapter(model, self.settings)
        return model.to(device)

    def _read(self, dtype: torch.dtype) -> tuple[PreTrainedModel, set[str]]:
        """The model, and the names of the weights that its files lack."""
        model, report = AutoModelForCausalLM.from_pretrained(
            self.settings.path,
            dtype=dtype,
            trust_remote_code=self.settings.trust_remote_code,
            output_loading_info=True,
        )
        return model, set(report["missing_keys"])

    def is_rounded_by(self, dtype: torch.dtype) -> bool:
        return self.trains_all and dtype not in (torch.float32, self.config.dtype)

    def exact_weights(self, dtype: torch.dtype) -> dict[str, Tensor] | None:
        """The float32 weights by name, if loading in `dtype` has rounded the stored ones."""
        if not self.is_rounded_by(dtype):
            return None
        return dict(self.load(torch.float32, torch.device("cpu")).named_parameters())

    def export(self, model: PreTrainedModel, folder: Path) -> None:
        """Write the files for `from_pretrained`. An adapter is also merged into `model`."""
        generation = model.generation_config
        # transformers loads generation configs that it refuses to save, such as a temperature
        # without do_sample. That must not cost a finished run its weights.
        model.generation_config = GenerationConfig()
        try:
            if lora.has_adapter(model):
                trained = {n: w.detach() for n, w in model.named_parameters() if w.requires_grad}
                lora.save_adapter(lora.adapter_config(model), trained, folder / "adapter")
                lora.merge(model)
            model.save_pretrained(folder)
            generation.to_json_file(folder / GENERATION_CONFIG_NAME)
            self.tokenizer.save_pretrained(folder)
        except (OSError, SafetensorError) as error:
            raise TrainingError(f"Cannot write the model to {folder}: {error}") from error
        finally:
            model.generation_config = generation


def _holds_adapter(key: str, path: str) -> ConfigError:
    return ConfigError(
        f"{key} is {path}, which holds a LoRA adapter ({lora.ADAPTER_CONFIG}). Name a model that "
        "it is merged into: a run's model folder, or what peft's merge_and_unload gives."
    )


@contextmanager
def _reading(part: str, key: str, path: str) -> Iterator[Any]:
    try:
        yield
    except (ConfigError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each file format and the Hub have error types of their own
        cause = " ".join(str(error).split())[:600]
        hint = " Set model.trust_remote_code=true to run it." if "custom code" in cause else ""
        raise ConfigError(
            f"Cannot load the {part} of {key}={path}. Check that it is an existing folder "
            f"or Hub name of a causal language model.{hint}\n{type(error).__name__}: {cause}"
        ) from error
