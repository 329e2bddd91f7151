"""A run's critic, as a classifier of tokens with one label."""

import json
from dataclasses import replace

from baton.checkpoint.export.base_files import GENERATION, as_json
from baton.checkpoint.export.source import CONFIG, CRITIC, Source
from baton.config.models import ADAPTER_CONFIG
from baton.errors import CheckpointError
from baton.model.files import ModelFiles, commit_of


def with_own_config(source: Source) -> Source:
    """It reads the policy's tokens, so it keeps the policy's tokenizer."""
    files = {n: data for n, data in source.files.items() if n not in (GENERATION, ADAPTER_CONFIG)}
    return replace(source, description=files | (source.under(CRITIC) or _from_start(source)))


def _from_start(source: Source) -> dict[str, bytes]:
    """For a checkpoint that does not describe its critic."""
    policy, settings = json.loads(source.files[CONFIG]), source.settings
    config, path = policy, settings.get("critic.path") or settings["model.path"]
    try:
        config = json.loads(ModelFiles(path, commit_of(path)).get(CONFIG).read_bytes())
    except (OSError, ValueError) as error:
        if settings.get("critic.path"):
            raise CheckpointError(
                f"The critic in {source.place} needs the {CONFIG} of the model that it began "
                f"as. Put that back at {path}.\n{error}"
            ) from None
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return {CONFIG: as_json(config | labels | {"dtype": policy.get("dtype")})}
