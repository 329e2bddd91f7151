"""A published checkpoint as transformers should see it: whose code runs, and unpacked weights."""

import logging
from functools import cache
from typing import Any

import torch
from safetensors import safe_open
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import GENERATION_CONFIG_NAME

from baton.errors import ConfigError
from baton.model.files import ModelFiles
from baton.model.quantized import (
    NARROW,
    SUPPORTED,
    Quantization,
    UnknownPacking,
    header_of,
    is_scale,
    without_quantization,
)

logger = logging.getLogger(__name__)

# By model type and class, transformers' type for it. DeepSeek's own code gives the experts no
# gradient. trust_remote_code does not choose it, as Kimi's and Moonlight's tokenizers need that.
_ALIASES = {
    ("deepseek_v2", "DeepseekV2ForCausalLM"): "deepseek_v2",
    ("deepseek_v3", "DeepseekV3ForCausalLM"): "deepseek_v3",
    ("kimi_k2", "DeepseekV3ForCausalLM"): "deepseek_v3",
    ("kimi_k25", "KimiK25ForConditionalGeneration"): "kimi_k25",
}


def read_config(
    files: ModelFiles, trust_remote_code: bool, key: str
) -> tuple[PreTrainedConfig, Quantization | None]:
    """The unpacked model's config, whose `auto_map` names a language model only if that runs."""
    settings, _ = PreTrainedConfig.get_config_dict(files.path, revision=files.commit)
    own = (settings.get("auto_map") or {}).get("AutoModelForCausalLM")
    name = (own or (settings.get("architectures") or [""])[0]).rpartition(".")[2]
    if alias := _ALIASES.get((settings.get("model_type", ""), name)):
        config = CONFIG_MAPPING[alias].from_dict(settings | {"model_type": alias})
        config.name_or_path = files.path
        if own and trust_remote_code:
            _note_unused_code(files.path, name)
    else:
        config = AutoConfig.from_pretrained(
            files.path, revision=files.commit, trust_remote_code=trust_remote_code
        )
    is_known = type(config) in AutoModelForCausalLM._model_mapping or has_towers(config)
    if alias or (own and is_known and not trust_remote_code):
        vars(config).pop("auto_map", None)
    if not (packing := without_quantization(vars(config))):
        return config, None
    if not (quantization := Quantization.of(packing)):
        raise _refusal(key, files, f"by {packing.get('quant_method', 'an unknown method')}")
    return config, quantization


def tied_as_stored(config: PreTrainedConfig, files: ModelFiles) -> PreTrainedConfig:
    """Mistral Small 3.1 has a head of its own, which its outer config ties by default.

    Loading sees that and unties it, but a model without weights would not.
    """
    inner = getattr(config.get_text_config(), "tie_word_embeddings", True)
    is_in_doubt = getattr(config, "tie_word_embeddings", False) and not inner
    if is_in_doubt and any(name.endswith("lm_head.weight") for name in files.tensor_names()):
        config.tie_word_embeddings = False
    return config


@cache  # for it to be said once
def _note_unused_code(path: str, name: str) -> None:
    text = "transformers' %s runs in place of that of %s. To run yours, give it another name."
    logger.info(text, name, path)


def read_tokenizer(path: str, trust_remote_code: bool, commit: str | None = None) -> Any:
    """Never mistral-common's, which has no chat template and wins wherever vLLM is installed."""
    return AutoTokenizer.from_pretrained(
        path, revision=commit, trust_remote_code=trust_remote_code, mistral_format=False
    )


def _refusal(key: str, files: ModelFiles, how: str) -> ConfigError:
    return ConfigError(
        f"{key} is {files.path}, whose weights are quantized {how}, in a form that baton cannot "
        f"unpack. It unpacks {SUPPORTED}. Name such a model, or the unquantized one."
    )


def auto_class(config: PreTrainedConfig) -> Any:
    """What loads the model: as a causal one if it can, or else whole, with its towers."""
    is_causal = type(config) in AutoModelForCausalLM._model_mapping or has_own_code(config)
    is_whole = has_towers(config) and not is_causal
    return AutoModelForImageTextToText if is_whole else AutoModelForCausalLM


def has_towers(config: PreTrainedConfig) -> bool:
    """Whether transformers knows it as a language model that also takes images."""
    is_known = type(config) in AutoModelForImageTextToText._model_mapping
    return is_known and not config.is_encoder_decoder


def has_own_code(config: PreTrainedConfig) -> bool:
    return "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})


def from_pretrained(
    kind: Any,
    files: ModelFiles,
    config: PreTrainedConfig,
    quantization: Quantization | None,
    key: str,
    **options: Any,
) -> tuple[PreTrainedModel, set[str]]:
    """The model of the class or auto class `kind`, and the weights that its files lack."""
    # Where torch's default device is a GPU, transformers would fetch kernels from the Hub.
    options |= {"output_loading_info": True, "use_kernels": False}
    if not quantization:
        model, report = kind.from_pretrained(
            files.path, revision=files.commit, config=config, **options
        )
        scale = min(filter(is_scale, report["unexpected_keys"]), default=None)
        if scale and _has_bytes_for_weights(files):
            raise _refusal(key, files, f"(it has {scale}) without a quantization_config")
        return model, set(report["missing_keys"])
    if hasattr(kind, "from_config"):  # an auto class needs a path, which rules out a state dict
        with torch.device("meta"):
            hollow = kind.from_config(config, trust_remote_code=options.pop("trust_remote_code"))
        kind, config = type(hollow), hollow.config
    if GENERATION_CONFIG_NAME in files.sizes():
        folder = files.get(GENERATION_CONFIG_NAME).parent
        options["generation_config"] = GenerationConfig.from_pretrained(folder)
    try:
        state = quantization.state_dict(files.safetensors())
    except UnknownPacking as error:
        raise _refusal(key, files, f"in part (as is {error})") from None
    model, report = kind.from_pretrained(None, config=config, state_dict=state, **options)
    model.name_or_path = model.config.name_or_path = files.path
    return model, set(report["missing_keys"])


def _has_bytes_for_weights(files: ModelFiles) -> bool:
    """transformers would take them for the weights themselves, and drop their scales."""
    headers = (header_of(safe_open(path, "pt")) for path in files.safetensors())
    return any(code.startswith(NARROW) for h in headers for code, _ in h.values())
