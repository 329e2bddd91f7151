"""Find a wrong path or name at once, where a run would first import torch for several seconds."""

import re
from pathlib import Path

from baton.config import Config
from baton.config.models import check_model_folder, holds_checkpoints
from baton.data.sources import check_exists
from baton.errors import ConfigError
from baton.rewards.functions import resolve_function
from baton.support import secrets
from baton.support.callables import check_file


def preflight(config: Config) -> None:
    """It opens no data and runs none of the user's code."""
    secrets.remember(config.model_dump(exclude={"data": {"train", "val"}}))
    if not (Path(config.model.path).is_dir() or holds_checkpoints(config.model.path)):
        check_model_folder("model.path", config.model.path)
    _check_system_prompt(config.data.system_prompt)
    for key, source in (("data.train", config.data.train), ("data.val", config.data.val)):
        if not config.verl.dataset_class:  # which may read any name in its own way
            check_exists(source or [], key)
    tools = config.tools.use
    callables: dict[str, list[object]] = {
        "reward.function": list(map(resolve_function, config.reward.functions)),
        "verl.dataset_class": [config.verl.dataset_class],
        "algorithm.advantage": [config.algorithm.advantage],
        "algorithm.loss": [config.algorithm.loss],
        "rollout.agent": [config.rollout.agent],
        "rollout.engine": [config.rollout.engine],
        "tools.use": list(tools) if isinstance(tools, list) else [tools],
        "train.hooks": list(config.train.hooks) if config.trains else [],
        "tracking.backends": list(config.tracking.backends),
    }
    for key, names in callables.items():
        for name in names:
            if isinstance(name, str) and "://" not in name:
                check_file(name, key)


def _check_system_prompt(text: str | None) -> None:
    """The templates and a judge's prompt may be files, so this one is taken for such a key too."""
    if text and re.fullmatch(r"\S+\.(txt|md|jinja2?|j2)", text):
        raise ConfigError(
            f"data.system_prompt is {text}, and the model would read that name and not the file. "
            f'Give the text itself, as in "data.system_prompt=$(cat {text})".'
        )
