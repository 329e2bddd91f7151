"""A critic is transformers' token classifier with one label, on a language model's layers."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForTokenClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForTokenClassification
from transformers.utils import logging as transformers_logging

from baton.errors import ConfigError
from baton.model.loading import ModelSource


def value_head(model: nn.Module) -> Any:
    return getattr(model, _head_name(model))


def _head_name(model: nn.Module) -> str:
    return "score" if hasattr(model, "score") else "classifier"


def critic_class(config: PreTrainedConfig) -> Any:
    kind = type(config)
    if kind in AutoModelForTokenClassification._model_mapping:
        return AutoModelForTokenClassification._model_mapping[kind]
    family = next(
        parent
        for parent in AutoModelForCausalLM._model_mapping[kind].__bases__
        if issubclass(parent, PreTrainedModel)
    )
    return type(
        family.__name__.replace("PreTrainedModel", "ForTokenClassification"),
        (GenericForTokenClassification, family),
        {
            "__module__": family.__module__,
            "config_class": kind,
            "base_model_prefix": family.base_model_prefix,
        },
    )


class CriticSource(ModelSource):
    def _read(self, dtype: torch.dtype) -> tuple[PreTrainedModel, set[str]]:
        """A head that the files lack starts at 0, and so gives no noise to the first advantages."""
        if self.is_classifier and (labels := self.config.num_labels) != 1:
            raise ConfigError(
                f"{self.key} is {self.settings.path}, a classifier with {labels} labels, but a "
                "critic gives one number. Name one with a single label, or a language model."
            )
        # In some families, a sequence classifier and a token classifier name their heads apart.
        with torch.device("meta"):
            prefix = _head_name(critic_class(self.config)(deepcopy(self.config)))
        is_renamed = self.is_classifier and prefix != "score"
        level = transformers_logging.get_verbosity()
        transformers_logging.set_verbosity_error()  # or it would warn of just that head
        try:
            model, report = critic_class(self.config).from_pretrained(
                self.files.path,
                revision=self.files.commit,
                dtype=dtype,
                num_labels=1,
                output_loading_info=True,
                key_mapping={r"^score\.": f"{prefix}."} if is_renamed else None,
            )
        finally:
            transformers_logging.set_verbosity(level)
        missing, head = set(report["missing_keys"]), value_head(model)
        if self.is_classifier and f"{prefix}.weight" in missing:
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
    def is_classifier(self) -> bool:
        """Whether the files hold a head that scores, as a reward model's do."""
        names = self.config.architectures or ()
        return any("Classification" in name or "Reward" in name for name in names)

    @property
    def is_supported(self) -> bool:
        """A model's own code names no class for its layers alone."""
        own_code = "AutoModelForCausalLM" in (getattr(self.config, "auto_map", None) or {})
        return not own_code and type(self.config) in AutoModelForCausalLM._model_mapping
