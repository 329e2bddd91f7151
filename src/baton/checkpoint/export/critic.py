"""A run's critic, as a classifier of tokens with one label."""

import json
from dataclasses import replace

from baton.checkpoint.export.base_files import GENERATION, as_json
from baton.checkpoint.export.skeleton import read_config
from baton.checkpoint.export.source import CONFIG, CRITIC, Source
from baton.config.models import ADAPTER_CONFIG
from baton.errors import CheckpointError
from baton.model.files import ModelFiles, commit_of


def with_own_config(source: Source, base: str | None) -> Source:
    """It reads the policy's tokens, so it keeps the policy's tokenizer."""
    files = {n: data for n, data in source.files.items() if n not in (GENERATION, ADAPTER_CONFIG)}
    return replace(source, description=files | (source.under(CRITIC) or _from_start(source, base)))


def _from_start(source: Source, base: str | None) -> dict[str, bytes]:
    """For a checkpoint that does not describe its critic."""
    path = base or source.settings.get("critic.path") or source.settings["model.path"]
    try:
        config = json.loads(ModelFiles(path, commit_of(path)).get(CONFIG).read_bytes())
    except (OSError, ValueError):
        raise CheckpointError(
            f"The critic in {source.place} needs the {CONFIG} of the model that it began as, "
            f"which is not at {path}. Name its present place with --base."
        ) from None
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return {CONFIG: as_json(config | labels | {"dtype": read_config(source).get("dtype")})}
