"""Read a language model or a critic, with its tokenizer, from a folder or the Hub."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForImageTextToText,
    AutoModelForTokenClassification,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.modeling_layers import GenericForTokenClassification
from transformers.utils import (
    GENERATION_CONFIG_NAME,
    LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,
    cached_file,
)
from transformers.utils import logging as transformers_logging

import baton.model.lora as lora
from baton.config import ModelConfig
from baton.config.models import ADAPTER_CONFIG, Adapter, check_model_folder, starting_adapter
from baton.errors import ConfigError
from baton.model.config_changes import ConfigChanges, check_same_weights, merged
from baton.model.decoding import decode, lead_ids
from baton.model.experts import router_paths
from baton.model.files import ModelFiles, commit_of, float32_weights
from baton.model.pretrained import (
    auto_class,
    from_pretrained,
    has_own_code,
    has_towers,
    read_config,
    read_tokenizer,
    tied_as_stored,
)
from baton.model.processor import Processor
from baton.model.quantized import Quantization
from baton.model.routing import freeze_routers
from baton.model.towers import freeze_towers, towers


@dataclass(frozen=True, slots=True)
class ModelSource:
    """A model's config, tokenizer and files, from which its weights can be loaded."""

    settings: ModelConfig
    config: PreTrainedConfig  # of the unpacked model, with an auto_map only if that code may run
    tokenizer: PreTrainedTokenizerBase
    token_count: int
    stop_ids: frozenset[int]
    files: ModelFiles  # of the base, where the settings name an adapter
    processor: Processor
    adapter: Adapter | None = None
    key: str = "model.path"  # the setting that errors speak of
    is_frozen: bool = False
    seed: int = 0  # of a new adapter
    packing: Quantization | None = None  # of the weights in the files
    changes: ConfigChanges = field(default_factory=ConfigChanges)  # which `config` has

    @classmethod
    def open(
        cls,
        settings: ModelConfig,
        *,
        key: str = "model.path",
        is_frozen: bool = False,
        commits: Mapping[str, str] | None = None,
    ) -> Self:
        """Read all but the weights. `commits` pins models on the Hub, by name."""
        adapter = starting_adapter(key, settings.path, settings.adapter)
        path = adapter.base if adapter else settings.path
        check_model_folder(key, path)
        with _reading("config", key, path):
            commit = (commits or {}).get(path) or commit_of(
                path, adapter.revision if adapter else None
            )
            files = ModelFiles(path, commit)
            stored, packing = read_config(files, settings.trust_remote_code, key)
        wanted = merged(adapter.config_changes if adapter else {}, settings.config)
        changes = ConfigChanges.of(wanted, files, stored)
        with _reading("weights", key, path):
            stored = tied_as_stored(stored, files)
            config = tied_as_stored(changes.applied(stored), files)
        with _reading("tokenizer", key, path):
            has_own = adapter and (adapter.folder / "tokenizer_config.json").exists()
            place = str(adapter.folder) if adapter and has_own else path
            tokenizer = read_tokenizer(place, settings.trust_remote_code, commit)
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
        stop_ids = _with_turn_ends(stop_ids, tokenizer)
        token_count = max(tokenizer.get_vocab().values()) + 1
        if adapter:
            with _reading("weights", key, path):
                lora.check_base(adapter, files, "model.adapter" if settings.adapter else key)
        processor_files = lora.processor_place(adapter, files)
        processor = Processor(processor_files, config, tokenizer, settings.processor_kwargs, key)
        if settings.train_tower and processor.refusal:
            raise ConfigError(f"model.train_tower is true, but {processor.refusal}, or remove it.")
        parts = (settings, config, tokenizer, token_count, frozenset(stop_ids), files, processor)
        source = cls(*parts, adapter, key, is_frozen, packing=packing, changes=changes)
        if wanted:
            before, after = (replace(source, config=deepcopy(each)) for each in (stored, config))
            check_same_weights(before.skeleton(), after.skeleton())
        return source

    def use_processor_template(self) -> bool:
        """Some models keep the template that knows images in a file that only a processor reads.

        It is not for text alone, as the tokenizer's may know more, such as tools. Gives whether
        the tokenizer now has another template.
        """
        name, tokenizer = LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE, self.tokenizer
        has_own = self.adapter and (self.adapter.folder / "tokenizer_config.json").exists()
        if has_own or self.processor.refusal or name not in self.files.sizes():
            return False
        if "image" in str(before := tokenizer.chat_template):
            return False
        with _reading("chat template", self.key, self.files.path):
            tokenizer.chat_template = json.loads(self.files.get(name).read_bytes())["chat_template"]
        return tokenizer.chat_template != before

    @property
    def quantization(self) -> str | None:
        """The `quant_method` of the files' own config. The model in memory is never quantized."""
        return self.packing.method if self.packing else None

    @property
    def trains_all(self) -> bool:
        return not (self.is_frozen or self.settings.lora_rank)

    @property
    def lora_rank(self) -> int:
        return self.adapter.rank if self.adapter else self.settings.lora_rank or 0

    def adapted_layers(self, skeleton: PreTrainedModel) -> list[str]:
        """The names of the layers that have the adapter, new or given."""
        if not self.adapter:
            return lora.targets(skeleton, self.settings) if self.settings.lora_rank else []
        layers = list(self._factors(skeleton))
        keys = list(filter(vars(self.settings).get, ("lora_targets", "lora_exclude")))
        if keys and {*layers} != {*lora.targets(skeleton, self.settings)}:
            raise ConfigError(
                f"model.{keys[0]} names other layers than the adapter at {self._adapter_key} has. "
                "Remove it to go on training that adapter, or name the merged model for a new one."
            )
        return layers

    @property
    def _adapter_key(self) -> str:
        return "model.adapter" if self.settings.adapter else self.key

    def _factors(self, model: PreTrainedModel) -> lora.Factors:
        assert self.adapter
        with _reading("adapter", self._adapter_key, self.settings.adapter or self.settings.path):
            return lora.read_factors(model, self.adapter, self._adapter_key)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Text as it was generated. A spare row of the embedding has none, nor an image's key."""
        every = np.asarray(ids, np.int64)
        known = every[(every >= 0) & (every < self.token_count)]
        return decode(self.tokenizer, known, self.token_count)

    def decode_following(self, ids: Sequence[int]) -> str:
        """The text that `ids` add to others. At a text's start, some tokenizers drop a space."""
        lead = lead_ids(self.tokenizer)
        return self.decode(np.concatenate([lead, np.asarray(ids, np.int64)])).removeprefix(
            self.decode(lead)
        )

    def skeleton(self) -> PreTrainedModel:
        """The model without memory behind it, for its shapes. It has no adapter."""
        with _reading("architecture", self.key, self.settings.path), torch.device("meta"):
            model = self._auto_class.from_config(
                self.config, trust_remote_code=self.settings.trust_remote_code
            )
        self._freeze_parts(model)
        return model

    def _freeze_parts(self, model: PreTrainedModel) -> None:
        freeze_towers(model, trains_vision=self.settings.train_tower)
        vars(model)["lacks_its_towers"] = has_towers(self.config) and not towers(model)
        if self.settings.freeze_routers:
            if not router_paths(model):
                raise ConfigError(
                    f"model.freeze_routers is true, but baton finds no router of fused experts in "
                    f"{type(model).__name__}. Remove it."
                )
            freeze_routers(model)

    @property
    def _auto_class(self) -> Any:
        return AutoModelForImageTextToText if self.settings.train_tower else auto_class(self.config)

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
        self._freeze_parts(model)  # before any is adapted
        if self.adapter:
            lora.load_adapter(model, self.adapter, self._factors(model))
        elif self.settings.lora_rank:
            lora.add_adapter(model, self.settings, self.seed)
        self._freeze_parts(model)
        if self.is_frozen:
            model.requires_grad_(False)
        return model.to(device)

    def _read(self, dtype: torch.dtype) -> tuple[PreTrainedModel, set[str]]:
        """The model, and the names of the weights that its files lack."""
        trust = self.settings.trust_remote_code
        stored = (self.files, self._new_config(), self.packing, self.key)
        return from_pretrained(self._auto_class, *stored, dtype=dtype, trust_remote_code=trust)

    def _new_config(self) -> PreTrainedConfig:
        """Building a model changes its config."""
        stored, _ = read_config(self.files, self.settings.trust_remote_code, self.key)
        return tied_as_stored(self.changes.applied(stored), self.files)

    def is_rounded_by(self, dtype: torch.dtype) -> bool:
        """Whether the weights as a whole lose digits. FP8 values times their scales do."""
        is_fp8 = self.packing and self.packing.label == "FP8"
        stored = None if is_fp8 else self.config.dtype
        return self.trains_all and dtype not in (torch.float32, stored)

    def exact_weights(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """By name, the float32 weights that loading in `dtype` has rounded."""
        if self.is_rounded_by(dtype):
            return dict(self.load(torch.float32, torch.device("cpu")).named_parameters())
        if not self.trains_all or dtype == torch.float32:
            return {}
        with _reading("weights", self.key, self.settings.path):
            return float32_weights(self.files, self.skeleton())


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


def value_head(model: nn.Module) -> Any:
    return getattr(model, _head_name(model))


def _head_name(model: nn.Module) -> str:
    return "score" if hasattr(model, "score") else "classifier"


def critic_class(config: PreTrainedConfig) -> Any:
    """The family's token classifier, which is made up where transformers has none."""
    kind = type(config)
    if kind in AutoModelForTokenClassification._model_mapping:
        return AutoModelForTokenClassification._model_mapping[kind]
    whole = auto_class(config)._model_mapping[kind]
    family = next(parent for parent in whole.__bases__ if issubclass(parent, PreTrainedModel))
    name = family.__name__.replace("PreTrainedModel", "ForTokenClassification")
    # transformers finds some renamings by the name of the class, as for Qwen2-VL's files.
    if has_towers(config) and (renamings := get_checkpoint_conversion_mapping(whole.__name__)):
        register_checkpoint_conversion_mapping(name, renamings, overwrite=True)
    return type(
        name,
        (GenericForTokenClassification, family),
        {
            "__module__": family.__module__,
            "config_class": kind,
            "base_model_prefix": family.base_model_prefix or "model",
        },
    )


def _with_attentions(_: nn.Module, __: Any, output: Any) -> None:
    """A token classifier hands them on, but Mamba's output has no such field."""
    if not hasattr(output, "attentions"):
        output.attentions = None


class WholeSource(ModelSource):
    """The model with its towers, even where its causal class leaves them out."""

    @property
    def _auto_class(self) -> Any:
        is_whole = has_towers(self.config) and not has_own_code(self.config)
        return AutoModelForImageTextToText if is_whole else auto_class(self.config)


class CriticSource(WholeSource):
    """A critic: transformers' token classifier with one label, on a language model's layers."""

    def _read(self, dtype: torch.dtype) -> tuple[PreTrainedModel, set[str]]:
        """A head that the files lack starts at 0, and so gives no noise to the first advantages."""
        if self._is_classifier and (labels := self.config.num_labels) != 1:
            raise ConfigError(
                f"{self.key} is {self.settings.path}, a classifier with {labels} labels, but a "
                "critic gives one number. Name one with a single label, or a language model."
            )
        # In some families, a sequence classifier and a token classifier name their heads apart.
        with torch.device("meta"):
            prefix = _head_name(critic_class(self.config)(deepcopy(self.config)))
        is_renamed = self._is_classifier and prefix != "score"
        config = self._new_config()
        config.num_labels = 1
        level = transformers_logging.get_verbosity()
        transformers_logging.set_verbosity_error()  # or it would warn of just that head
        try:
            model, missing = from_pretrained(
                critic_class(config),
                *(self.files, config, self.packing, self.key),
                dtype=dtype,
                key_mapping={r"^score\.": f"{prefix}."} if is_renamed else None,
            )
        finally:
            transformers_logging.set_verbosity(level)
        model.base_model.register_forward_hook(_with_attentions)
        head = value_head(model)
        if self._is_classifier and f"{prefix}.weight" in missing:
            raise ConfigError(
                f"{self.key} is {self.settings.path}, whose head is not a single linear layer "
                "named score, and would be lost. Name another reward model, or a language model."
            )
        for name, weight in list(head.named_parameters()):
            if f"{prefix}.{name}" in missing:
                missing.remove(f"{prefix}.{name}")
                setattr(head, name, nn.Parameter(weight.new_zeros(weight.shape)))
        return model, missing

    @property
    def _is_classifier(self) -> bool:
        """Whether the files hold a head that scores, as a reward model's do."""
        names = self.config.architectures or ()
        return any("Classification" in name or "Reward" in name for name in names)

    @property
    def is_supported(self) -> bool:
        """Whether a critic can be built. A model's own code names no class for its layers."""
        known = auto_class(self.config)._model_mapping
        return not has_own_code(self.config) and type(self.config) in known


def _with_turn_ends(stop_ids: set[int], tokenizer: Any) -> set[int]:
    """A checkpoint may list too few, and its model would then write its tools' results itself."""
    template, added = str(tokenizer.chat_template), tokenizer.get_added_vocab()
    marks = ("<|return|>", "<|call|>", "<|observation|>", "<|tool_response>")
    ends = {added[mark] for mark in marks if mark in template and mark in added}
    # In harmony it ends only a part of a turn, such as the analysis.
    inner = {added.get("<|end|>")} if added.get("<|return|>") in ends else set()
    return {token for token in stop_ids | ends if token not in inner}
