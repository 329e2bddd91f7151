"""A LoRA run's adapter, as peft loads it on the run's base."""

import json
from dataclasses import replace

from baton.checkpoint.export import skeleton
from baton.checkpoint.export.base import Base
from baton.checkpoint.export.base_files import GENERATION, as_json
from baton.checkpoint.export.layout import Layout
from baton.checkpoint.export.source import CONFIG, Source
from baton.config.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_HASH
from baton.errors import CheckpointError
from baton.model.names import LoadedNames


def adapter_layout(
    source: Source, base: Base | None, dtype_name: str | None, trust: bool
) -> Layout:
    """It has the tokenizer too, whose template may not be the base's."""
    if ADAPTER_CONFIG not in source.description or source.is_critic:
        raise CheckpointError(
            f"The checkpoint {source.place} is not of a policy with model.lora_rank, so it has "
            "no adapter to write. Leave --adapter out."
        )
    config, dtype = (
        json.loads(source.files[ADAPTER_CONFIG]),
        skeleton.DTYPES[dtype_name or "float32"],
    )
    layers = {name.partition(".lora_")[0] for name in source.weights}
    renamed = _in_base_class(source, base, layers, trust) if base else {}
    weights = {}
    for name, weight in source.weights.items():
        layer, _, rest = name.replace(".default.", ".").partition(".lora_")
        # AutoModelForCausalLM gives the language model alone. peft skips the other class's names.
        for each in (layer, renamed.get(layer, layer)):
            weights[f"base_model.model.{each}.lora_{rest}"] = weight.cast(dtype)
    config["target_modules"] = sorted({*layers, *renamed.values()})
    of_model = (CONFIG, GENERATION, "modeling_", "configuration_")
    files = {name: data for name, data in source.files.items() if not name.startswith(of_model)}
    if base:
        config |= {"base_model_name_or_path": base.path, "revision": base.commit}
        files[BASE_HASH] = base.weights_hash.encode()
    return Layout(files | {ADAPTER_CONFIG: as_json(config)}, {ADAPTER_WEIGHTS: weights})


def _in_base_class(source: Source, base: Base, layers: set[str], trust: bool) -> dict[str, str]:
    """Their names there, if baton has trained the language model within a larger class."""
    as_published = replace(source, description=base.files, weights={})
    classes = (skeleton.read_config(each).get("architectures") for each in (source, as_published))
    if (name := next(classes)) == (next(classes) or name):
        return {}
    trained, whole = (skeleton.build(each, None, trust) for each in (source, as_published))
    if not whole.can_generate():
        return {}
    ours, theirs, renamed = LoadedNames(trained), LoadedNames(whole), {}
    for stored in (name for header in base.tensors.values() for name in header):
        if (own := ours(stored)) and (other := theirs(stored)):
            renamed[own.name.removesuffix(".weight")] = other.name.removesuffix(".weight")
    return {layer: renamed[layer] for layer in layers & renamed.keys()}
