"""Where a command writes: the folder that it names, or else its own, or one that no run has."""

import glob
import itertools
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from baton.checkpoint.paths import StoragePath
from baton.checkpoint.storage import storage_path
from baton.config import Config, DataSource
from baton.errors import ConfigError, RunFolderError
from baton.plan import with_steps
from baton.run.settings import WHOLE_EPOCHS, Settings, differences, is_typed
from baton.tracking import RunFolder
from baton.tracking.files import plain
from baton.tracking.folders import read_info

logger = logging.getLogger(__name__)

_CHOOSING_TIMEOUT_S = 120.0
_OF_A_RAY_JOB = "/working_dir_files/_ray_pkg_"


def output_dir(config: Config) -> Path:
    """`output_dir`, or else the folder of the first run of this model and data."""
    if config.output_dir:
        return Path(config.output_dir)
    if not config.trains:
        return Path("runs").absolute()
    name = _name(Path(config.model.path).name, config.data.train or _task(config))
    return Path("runs", f"{name}-{config.command}".removesuffix("-train")).absolute()


def checkpoint_dir(config: Config) -> StoragePath:
    return storage_path(config.checkpoint.dir or output_dir(config) / "checkpoints")


def eval_dir(config: Config) -> Path:
    """An evaluation's folder, below `output_dir`, which may be a run's or a future run's."""
    model = Path(config.model.path)
    name = model.parent.name if model.name == "model" else model.name
    if model.parent.name == "checkpoints":
        name = f"{model.parent.parent.name}-{name}"
    return output_dir(config) / "eval" / _name(name, config.data.val or _task(config))


def check_places(config: Config) -> None:
    if config.trains and _OF_A_RAY_JOB in str(checkpoint_dir(config)):
        key = "checkpoint.dir" if config.checkpoint.dir else "output_dir"
        raise ConfigError(
            f"The checkpoints would go to {checkpoint_dir(config)}, in a Ray job's temporary copy "
            f"of its working directory, which Ray may delete after the job. Set {key} to an "
            "absolute path that all nodes share."
        )
    if Path(config.checkpoint.dir or "/").is_relative_to(output_dir(config) / "model"):
        raise ConfigError(
            f"checkpoint.dir is {config.checkpoint.dir}, which the final model replaces. Name "
            "another folder."
        )


def has_whole_epochs(folder: Path) -> bool:
    """A run keeps its length, and an earlier baton's rounded each epoch to whole steps."""
    with suppress(OSError):  # opening the folder reports that
        info = read_info(folder)
        return bool(info.get("saved_step") and info["settings"].get(WHOLE_EPOCHS, True))
    return False


def claim_folder(config: Config, settings: Settings) -> RunFolder:
    """Choose a folder and hold it. A sweep's runs may start together, so they choose in turn."""
    parent = output_dir(config).parent
    try:
        parent.mkdir(exist_ok=True)
        with FileLock(parent / ".lock", timeout=_CHOOSING_TIMEOUT_S):
            folder = RunFolder(choose_folder(config, settings))
            folder.reserve(settings)
            return folder
    except (OSError, RunFolderError) as error:
        raise ConfigError(
            f"Cannot make a run folder in {parent}. Mend that, or set output_dir.\n{error}"
        ) from None


def choose_folder(config: Config, now: Settings) -> Path:
    """The folder of a run whose `config`, as it was given, names none. It changes nothing."""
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
    critics = with_steps(config, before["train.steps"]).critic.optim
    if before.get("critic.optim") == plain(critics):
        lines.pop("critic.optim", None)
    return [line for key, line in lines.items() if is_typed(key, before, now)]


def _task(config: Config) -> str | None:
    """An environment's name, without what changes with its address."""
    kind, _, name = (config.rollout.env or "").partition(":")
    return (kind if kind == "openenv" else name[:80]) or None


def _name(model: str, data: DataSource | None) -> str:
    first = data[0] if isinstance(data, list) and data else data
    return re.sub(
        r"[^\w.-]+", "_", f"{model}-{Path(first).stem if isinstance(first, str) else 'rows'}"
    )
