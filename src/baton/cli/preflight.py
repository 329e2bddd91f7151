"""Find a wrong path or name at once, where a run would first import torch for several seconds."""

from pathlib import Path

from baton.config import Config
from baton.config.models import check_model_folder
from baton.data.sources import check_exists
from baton.rewards.functions import resolve_function
from baton.support import secrets
from baton.support.callables import check_file


def preflight(config: Config) -> None:
    """It opens no data and runs none of the user's code."""
    secrets.remember(config.model_dump(exclude={"data": {"train", "val"}}))
    if not (Path(config.model.path).is_dir() or "://" in config.model.path):
        check_model_folder("model.path", config.model.path)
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
