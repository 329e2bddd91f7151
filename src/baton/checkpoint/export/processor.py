"""The files of a model's processor, with the settings that the run gave it."""

import inspect
import json
from collections.abc import Mapping

from transformers.utils import (
    CHAT_TEMPLATE_FILE,
    IMAGE_PROCESSOR_NAME,
    LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,
    PROCESSOR_NAME,
)

from baton.checkpoint.export.source import as_json
from baton.model import ModelSource
from baton.model.lora import processor_place

PROCESSOR_FILES = (IMAGE_PROCESSOR_NAME, PROCESSOR_NAME, "video_preprocessor_config.json")


def processor_files(source: ModelSource) -> dict[str, bytes]:
    """None for a model that takes no images. A file that needs no change keeps its bytes."""
    if source.processor.refusal:
        return {}
    place = processor_place(source.adapter, source.files)
    names = place.sizes().keys() & PROCESSOR_FILES
    files = {name: place.get(name).read_bytes() for name in sorted(names)}
    stored = {name: json.loads(files.get(name, "{}")) for name in PROCESSOR_FILES[:2]}
    images, whole = (dict(each) for each in stored.values())
    whole.pop("chat_template", None)  # it would win over the one that the tokenizer is saved with
    for name, value in source.settings.processor_kwargs.items():
        if name in inspect.signature(type(source.processor.own).__init__).parameters:
            whole[name] = value
            continue
        if "image_processor" in whole:
            whole["image_processor"] = whole["image_processor"] | {name: value}
        if IMAGE_PROCESSOR_NAME in files:
            images[name] = value
    changed = {IMAGE_PROCESSOR_NAME: images, PROCESSOR_NAME: whole}
    return files | {name: as_json(new) for name, new in changed.items() if new != stored[name]}


def has_other_template(files: Mapping[str, bytes], template: str) -> bool:
    """Whether `template` is one for images, and there is a processor that would not read it."""
    if "image" not in template or files.keys().isdisjoint(PROCESSOR_FILES):
        return False
    if legacy := files.get(LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE):
        return bool(json.loads(legacy).get("chat_template") != template)
    return CHAT_TEMPLATE_FILE not in files
