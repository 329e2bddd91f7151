"""The folder that an engine builds its model from, where the checkpoint's own would mislead it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from baton.model.loading import ModelSource
from baton.model.quantized import without_quantization

_CONFIG, _GENERATION = "config.json", "generation_config.json"
# vLLM would prefer these to the config: ModelOpt's quantization, and Mistral's own format.
_RIVALS = {"hf_quant_config.json", "params.json"}
_SMALL = (".json", ".py", ".jinja", ".model", ".txt")
# What transformers' code for a model type takes for granted, and engines read from the config.
_IMPLIED = {"deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}}


@contextmanager
def engine_folder(source: ModelSource) -> Iterator[str]:
    """The model's path, or else a folder without weights that describes the model as it is trained.

    That model is never quantized, and may be of another type than the files name, as Kimi K2 is.
    """
    files = source.files
    stored = json.loads(files.get(_CONFIG).read_bytes())
    config = json.loads(source.changes.edited or files.get(_CONFIG).read_bytes())
    without_quantization(config)
    if config.get("model_type") != (kind := type(source.config).model_type) and _is_own(source):
        config["model_type"] = kind
        config.pop("auto_map", None)
    config = _IMPLIED.get(config.get("model_type"), {}) | config
    if "text_config" in config and _is_tied_from_outside(source):
        config["text_config"]["tie_word_embeddings"] = True
    if config.get("tie_word_embeddings"):  # where the files have a head all the same, it is untied
        config["tie_word_embeddings"] = getattr(source.config, "tie_word_embeddings", True)
    names = files.sizes().keys()
    unwanted = names & _RIVALS
    # vLLM's Gemma 4 would rule those tokens out, whatever a request says.
    if _GENERATION in names and json.loads(files.get(_GENERATION).read_bytes()).get(
        "suppress_tokens"
    ):
        unwanted.add(_GENERATION)
    if config == stored and not unwanted:
        yield files.path
        return
    with TemporaryDirectory(prefix="baton-engine-") as folder:
        for name in names - {_CONFIG, *unwanted}:
            if name.endswith(_SMALL) and "/" not in name and not name.endswith(".index.json"):
                Path(folder, name).symlink_to(files.get(name).resolve())
        Path(folder, _CONFIG).write_text(json.dumps(config))
        yield folder


def _is_tied_from_outside(source: ModelSource) -> bool:
    """transformers ties a composite model's head by the outer config, and SGLang by the text's."""
    if getattr(source.config.get_text_config(), "tie_word_embeddings", False):
        return False
    model = source.skeleton()
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def _is_own(source: ModelSource) -> bool:
    """Whether transformers has the model's code."""
    return type(source.config).__module__.startswith("transformers.")
