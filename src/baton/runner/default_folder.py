"""The folder of a run that names none: its own if it has one, and else one that no run has."""

import glob
import itertools
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from baton.config import Config
from baton.errors import ConfigError, RunFolderError
from baton.runner.plan import Plan, output_dir
from baton.runner.settings import Settings, differences, is_typed, settings_of
from baton.tracking import RunFolder
from baton.tracking.folders import read_info

logger = logging.getLogger(__name__)

_CHOOSING_TIMEOUT_S = 120.0


def choose_folder(config: Config, plan: Plan) -> Path:
    """It changes nothing. `config` is as it was given."""
    return _choose(config, settings_of(plan))


def claim_folder(config: Config, plan: Plan) -> RunFolder:
    """The runs of a sweep may start together, so they choose in turn."""
    parent, settings = output_dir(config).parent, settings_of(plan)
    try:
        parent.mkdir(exist_ok=True)
        with FileLock(parent / ".lock", timeout=_CHOOSING_TIMEOUT_S):
            folder = RunFolder(_choose(config, settings))
            folder.reserve(settings)
            return folder
    except (OSError, RunFolderError) as error:
        raise ConfigError(
            f"Cannot make a run folder in {parent}. Mend that, or set output_dir.\n{error}"
        ) from None


def _choose(config: Config, now: Settings) -> Path:
    usual, others = output_dir(config), {}
    numbered = usual.parent.glob(f"{glob.escape(usual.name)}-[0-9]*")
    for path in (usual, *sorted(p for p in numbered if p.name[len(usual.name) + 1 :].isdecimal())):
        with suppress(OSError):
            if before := read_info(path).get("settings"):
                others[path] = _typed_differences(config, before, now)
    taken = {path: lines for path, lines in others.items() if RunFolder(path).is_taken}
    if own := next((path for path, lines in taken.items() if not lines), None):
        return own
    more = (usual.with_name(f"{usual.name}-{number}") for number in itertools.count(2))
    path = next(p for p in itertools.chain([usual], more) if not RunFolder(p).is_taken)
    if taken:
        nearest = min(taken, key=lambda path: len(taken[path]))
        logger.info(
            "This is a new run, because in %s, %s. To continue that one instead, set output_dir=%s",
            *(nearest.name, "; ".join(taken[nearest]), nearest),
        )
    return path


def _typed_differences(config: Config, before: Mapping[str, Any], now: Settings) -> list[str]:
    """The same command over an edited file is no new run, and resuming it says what changed."""
    if before.get("command", "train") != now["command"]:
        return ["the command was another"]
    lines = differences(before, now)
    lines.pop("train.steps", None)  # more extend a run, and a share of them is then more too
    ratio = config.optim.warmup_ratio
    if ratio and before["optim.warmup_steps"] == int(ratio * before["train.steps"]):
        lines.pop("optim.warmup_steps", None)
    return [line for key, line in lines.items() if is_typed(key, before, now)]
