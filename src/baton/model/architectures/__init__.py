"""The families of the fast path. Each file here has one, as `ARCHITECTURES`, by model type.

They are listed, because a probe on a short input cannot see what a model does only at length. The
tests compare each entry with transformers.
"""

from importlib import import_module
from pkgutil import iter_modules

from transformers import PreTrainedConfig

from baton.model.architectures.base import Architecture

FAST_MODEL_TYPES: dict[str, Architecture] = {
    kind: architecture
    for module in iter_modules(__path__)
    for kind, architecture in vars(import_module(f"{__name__}.{module.name}"))
    .get("ARCHITECTURES", {})
    .items()
}
# Their cache keeps a sliding window that their whole pass ignores, which no short probe shows.
INEXACT_CACHES = frozenset({"moshi"})
# Their logits drift with the number of tokens that follow, too little for a short probe.
NOT_CAUSAL = frozenset({"prophetnet"})


def architecture_of(config: PreTrainedConfig) -> Architecture:
    """That of the language model. An unlisted one gets the defaults."""
    return FAST_MODEL_TYPES.get(config.get_text_config(decoder=True).model_type, Architecture())


def why_not_fast(config: PreTrainedConfig) -> str | None:
    """Why the fast path cannot serve this model, or None if it can."""
    text = config.get_text_config(decoder=True)
    for kind in (config.model_type, text.model_type):
        if kind not in FAST_MODEL_TYPES:
            return f"the fast path does not cover the {kind} architecture"
    if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        return "the model brings its own code"
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or not getattr(text, "is_causal", True):
        return "its attention is bidirectional"
    return architecture_of(config).why_not(text)


def logit_transform(config: PreTrainedConfig) -> tuple[float, float | None]:
    """The scale and soft cap that a fast-path model puts on its output head."""
    outer = FAST_MODEL_TYPES.get(config.model_type, Architecture())
    return outer.logits(config.get_text_config(decoder=True))
