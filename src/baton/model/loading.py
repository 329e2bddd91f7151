"""Read a model and its tokenizer from a folder or the Hub."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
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
from baton.config.models import ADAPTER_CONFIG, Adapter, check_model_folder, read_adapter
from baton.errors import ConfigError
from baton.model.adapter_loading import Factors, check_base, load_adapter, read_factors
from baton.model.files import ModelFiles, commit_of


@dataclass(frozen=True, slots=True)
class ModelSource:
    """All of a model but its weights."""

    settings: ModelConfig
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    token_count: int
    stop_ids: frozenset[int]
    files: ModelFiles  # of the base, where the settings name an adapter
    adapter: Adapter | None = None
    key: str = "model.path"  # the setting that errors speak of
    is_frozen: bool = False
    seed: int = 0  # of a new adapter

    @classmethod
    def open(
        cls,
        settings: ModelConfig,
        *,
        key: str = "model.path",
        is_frozen: bool = False,
        commits: Mapping[str, str] | None = None,
    ) -> Self:
        """`commits` are those to take of models on the Hub, by name."""
        adapter = read_adapter(key, settings.path)
        path = adapter.base if adapter else settings.path
        check_model_folder(key, path)
        with _reading("config", key, path):
            commit = (commits or {}).get(path) or commit_of(
                path, adapter.revision if adapter else None
            )
            options: Any = {"trust_remote_code": settings.trust_remote_code, "revision": commit}
            config = AutoConfig.from_pretrained(path, **options)
        if getattr(config, "quantization_config", None):
            raise ConfigError(
                f"{key} is {path}, whose weights are quantized, which baton cannot run. Name "
                "the unquantized model."
            )
        with _reading("tokenizer", key, path):
            has_own = adapter and (adapter.folder / "tokenizer_config.json").exists()
            tokenizer = AutoTokenizer.from_pretrained(settings.path if has_own else path, **options)
            if not tokenizer.encode("a", add_special_tokens=False):
                raise ValueError("It has no vocabulary; save the tokenizer beside the model.")
        # The generation config gives its end-of-sequence ids and nothing else.
        holders = [tokenizer, config, config.get_text_config(decoder=True)]
        with _reading("generation config", key, path):
            # A model need not have one, but a damaged one must not pass for none.
            if cached_file(
                path,
                GENERATION_CONFIG_NAME,
                revision=commit,
                _raise_exceptions_for_missing_entries=False,
            ):
                holders.append(GenerationConfig.from_pretrained(path, revision=commit or "main"))
        stop_ids: set[int] = set()
        for holder in holders:
            ids = getattr(holder, "eos_token_id", None)
            stop_ids.update([ids] if isinstance(ids, int) else ids or [])
        token_count = max(tokenizer.get_vocab().values()) + 1
        stops, files = frozenset(stop_ids), ModelFiles(path, commit)
        if adapter:
            with _reading("weights", key, path):
                check_base(adapter, files, key)
        return cls(settings, config, tokenizer, token_count, stops, files, adapter, key, is_frozen)

    @property
    def trains_all(self) -> bool:
        return not (self.is_frozen or self.settings.lora_rank)

    @property
    def lora_rank(self) -> int:
        return self.adapter.rank if self.adapter else self.settings.lora_rank or 0

    def adapted_layers(self, skeleton: PreTrainedModel) -> list[str]:
        """The names of those that have the adapter, new or given."""
        if not self.adapter:
            return lora.targets(skeleton, self.settings) if self.settings.lora_rank else []
        layers = list(self._factors(skeleton))
        if self.settings.lora_targets and {*layers} != {*lora.targets(skeleton, self.settings)}:
            raise ConfigError(
                f"model.lora_targets names other layers than the adapter at {self.key} has. "
                "Remove it to go on training that adapter, or name the merged model for a new one."
            )
        return layers

    def _factors(self, model: PreTrainedModel) -> Factors:
        assert self.adapter
        with _reading("adapter", self.key, self.settings.path):
            return read_factors(model, self.adapter, self.key)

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
            raise ConfigError(
                f"{key} is {path}, which holds a LoRA adapter ({ADAPTER_CONFIG}). Download the "
                "adapter's files to a folder of their own, and name that."
            )
        if missing := sorted(lacking):
            raise ConfigError(
                f"{key} is {path}, which lacks {len(missing)} of the weights of "
                f"{type(model).__name__}, such as {missing[0]}. They would start out random. Name "
                "a whole causal language model."
            )
        model.config.return_dict = True
        if model.config.model_type == "rwkv":
            model.config.rescale_every = 0  # or its first pass would divide its weights in place
        if self.adapter:
            load_adapter(model, self.adapter, self._factors(model))
        elif self.settings.lora_rank:
            lora.add_adapter(model, self.settings, self.seed)
        if self.is_frozen:
            model.requires_grad_(False)
        return model.to(device)

    def _read(self, dtype: torch.dtype) -> tuple[PreTrainedModel, set[str]]:
        """The model, and the names of the weights that its files lack."""
        model, report = AutoModelForCausalLM.from_pretrained(
            self.files.path,
            revision=self.files.commit,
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
