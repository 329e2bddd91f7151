"""The model without memory behind it, which knows how transformers names and stores weights."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from baton.checkpoint.export.source import CONFIG, Source
from baton.errors import CheckpointError
from baton.model.critic import critic_class

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")}
_VALUE_HEAD = re.compile(r"(base_model\.model\.)?score\.")


def read_config(source: Source) -> dict[str, Any]:
    try:
        config = dict(json.loads(source.files[CONFIG]))
    except (ValueError, TypeError) as error:
        raise CheckpointError(
            f"The {CONFIG} of {source.place} is damaged: {error}. Replace it with that of the "
            "model that the run began with."
        ) from None
    if config.get("quantization_config"):
        raise CheckpointError(
            f"The model in {source.place} is quantized, and baton exports only unquantized ones. "
            "Load the checkpoint into the model, and call its save_pretrained."
        )
    return config


def build(source: Source, dtype: torch.dtype | None, trust_remote_code: bool) -> PreTrainedModel:
    with tempfile.TemporaryDirectory(prefix="baton-export-") as temporary:
        folder = Path(temporary, "baton_export")  # transformers caches code under this name
        for name, data in source.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        try:
            with torch.random.fork_rng(devices=[]):  # a run that saves must draw the same numbers
                kind, config = _class_and_config(source, folder, trust_remote_code)
                with torch.device("meta"):
                    return kind._from_config(config, dtype=dtype, attn_implementation="eager")
        except CheckpointError:
            raise
        except Exception as error:  # each model checks its config in its own way
            cause = " ".join(str(error).split())[:600]
            raise CheckpointError(
                f"Cannot build the model of {source.place}. Check its {CONFIG}, and that "
                f"transformers {transformers.__version__} can load the model.\n"
                f"{type(error).__name__}: {cause}"
            ) from error


def _class_and_config(source: Source, folder: Path, trust: bool) -> tuple[Any, Any]:
    settings = read_config(source)
    if source.is_critic:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return critic_class(config), config
    name = (settings.get("architectures") or [""])[0].removeprefix("FSDP")
    references = [ref for ref in settings.get("auto_map", {}).values() if isinstance(ref, str)]
    own_code = next((ref for ref in references if ref.endswith(f".{name}")), None)
    if own_code and trust:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
        return get_class_from_dynamic_module(own_code, folder), config
    # A critic of verl's keeps the config of the language model that it was made from.
    if any(map(_VALUE_HEAD.match, source.weights)):
        has_bias = any(_VALUE_HEAD.match(n) and n.endswith(".bias") for n in source.weights)
        name = name.replace(
            "ForCausalLM", f"For{'Token' if has_bias else 'Sequence'}Classification"
        )
    kind = getattr(transformers, name, None)
    if kind is None and trust:  # a class of the caller's own
        kind = next((c for c in _subclasses(PreTrainedModel) if c.__name__ == name), None)
    if kind is not None:
        return kind, kind.config_class.from_pretrained(folder)
    if references and not trust:
        raise CheckpointError(
            f"The model in {source.place} comes with code of its own. If you trust it, add "
            "--trust-remote-code, or for `baton eval` model.trust_remote_code=true."
        )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    return AutoModelForCausalLM._model_mapping[type(config)], config


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in reversed(kind.__subclasses__()):
        yield subclass
        yield from _subclasses(subclass)
