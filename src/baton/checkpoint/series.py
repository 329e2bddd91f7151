"""The checkpoints of successive steps, and which of them is the newest."""

import logging
import os
import re

from baton.checkpoint.manifest import MANIFEST, state_folders
from baton.checkpoint.places import Place, place_of
from baton.checkpoint.stored import Checkpoint
from baton.errors import CheckpointError, DamagedCheckpointError

logger = logging.getLogger(__name__)

TRACKER = "latest_checkpointed_iteration.txt"
STEP_FOLDER = "global_step_{}"


def get_checkpoint_tracker_filename(root_path: str | os.PathLike[str]) -> str:
    return os.path.join(root_path, TRACKER)  # noqa: PTH118 (it may be a URL)


def find_latest_ckpt_path(
    path: str | os.PathLike[str] | None, directory_format: str = STEP_FOLDER
) -> str | None:
    """The newest step's folder that verifies, with a warning for each newer one.

    A folder that baton did not write counts only if the tracker file names its step.
    """
    if path is None:
        return None
    try:
        folder = _latest(place_of(path), directory_format)
    except OSError as error:
        raise CheckpointError(f"Cannot look for checkpoints in {path}: {error}.") from error
    return None if folder is None else os.path.join(path, folder.name)  # noqa: PTH118


def _latest(root: Place, directory_format: str) -> Place | None:
    tracked, folders = tracked_step(root), numbered(root, directory_format)
    # Only the caller's tracker says that all roles of a step have been saved.
    last = tracked if tracked in folders and members(folders[tracked]) else None
    for step, folder in folders.items():
        found = members(folder)
        is_early = last is not None and step > last and found != [folder]
        if is_early or not (found or step == tracked):
            continue
        try:
            for member in found:
                Checkpoint(member).verify()
        except DamagedCheckpointError as error:
            logger.warning("%s It is passed over.", error)
        else:
            return folder
    return None


def numbered(root: Place, pattern: str = STEP_FOLDER) -> dict[int, Place]:
    """The entries of `root` that are named by `pattern`, newest first."""
    found = {}
    for name in root.names():
        for digits in re.findall(r"\d+", name):
            if name in (pattern.format(int(digits)), pattern.replace("{}", digits)):
                found[int(digits)] = root / name
    return dict(sorted(found.items(), reverse=True))


def members(folder: Place) -> list[Place]:
    """A step's folder is a checkpoint, or holds one for each role, as verl's `actor/`."""
    if state_folders(folder) or MANIFEST in folder.names():
        return [folder]
    return [folder / name for name in folder.names() if state_folders(folder / name)]


def tracked_step(root: Place) -> int | None:
    try:
        return int((root / TRACKER).read())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        logger.warning("%s names no step, and is ignored.", root / TRACKER)
        return None
