"""The base's files, with the few settings that training has changed."""

import json
import re
from collections.abc import Mapping
from typing import Any

from baton.checkpoint.export.base import Base

GENERATION, TEMPLATE = "generation_config.json", "chat_template.jinja"
_MORE_TEMPLATES = "additional_chat_templates/"
_OF_A_TOKENIZER = re.compile(r"tokenizer|vocab|merges|special_tokens_map|added_tokens")
_HOLD_A_TEMPLATE = ("tokenizer_config.json", "chat_template.json", "processor_config.json")


def as_trained(base: Base, trained: Mapping[str, bytes]) -> dict[str, bytes]:
    """`trained` are the files of the model and tokenizer as the run held them."""
    files = dict(base.files)
    files[GENERATION] = with_stop_ids(files.get(GENERATION) or trained[GENERATION], base.stop_ids)
    if base.has_other_tokenizer:
        files = {name: data for name, data in files.items() if not _OF_A_TOKENIZER.match(name)}
        files |= {name: data for name, data in trained.items() if _OF_A_TOKENIZER.match(name)}
    if TEMPLATE not in trained or (template := trained[TEMPLATE].decode()) == _template(files):
        return files
    for name in _HOLD_A_TEMPLATE:
        if "chat_template" in (settings := json.loads(files.get(name, "{}"))):
            files[name] = as_json(settings | {"chat_template": template})
    files = {name: data for name, data in files.items() if not name.startswith(_MORE_TEMPLATES)}
    return files | {n: d for n, d in trained.items() if n.startswith((TEMPLATE, _MORE_TEMPLATES))}


def with_stop_ids(generation: bytes, stop_ids: list[int]) -> bytes:
    """Generation must end wherever training ended a reply."""
    settings = json.loads(generation)
    ids = settings.get("eos_token_id")
    ids = [ids] if isinstance(ids, int) else ids or []
    if not (missing := [each for each in stop_ids if each not in ids]):
        return generation
    settings.pop("_from_model_config", None)  # or transformers may make it anew from the config
    return as_json(settings | {"eos_token_id": ids + missing})


def as_json(settings: Mapping[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, sort_keys=True) + "\n").encode()


def _template(files: Mapping[str, bytes]) -> str | None:
    if TEMPLATE in files:
        return files[TEMPLATE].decode().replace("\r\n", "\n")
    found = json.loads(files.get("tokenizer_config.json", "{}")).get("chat_template")
    if isinstance(found, list):
        found = {each["name"]: each["template"] for each in found}
    return found.get("default") if isinstance(found, dict) else found
