"""Which checkpoint a path means."""

import logging

from baton.checkpoint.export import verl
from baton.checkpoint.export.source import CONFIG, Source, from_checkpoint
from baton.checkpoint.manifest import MANIFEST, state_folders
from baton.checkpoint.places import Place, place_of
from baton.checkpoint.series import numbered
from baton.checkpoint.stored import Checkpoint
from baton.config.yaml_io import parse
from baton.errors import CheckpointError, ConfigError, DamagedCheckpointError

logger = logging.getLogger(__name__)


def find(place: Place, *, is_critic: bool = False) -> Source:
    """The verified model at `place`, or in the newest whole checkpoint under it."""
    if place.name == "critic" and not place.names():  # as verl's checkpoints have it
        return find(place.parent, is_critic=True)
    if source := _open(place, is_critic):
        return source
    for root in (*_named_by_run(place), place / "checkpoints", place):
        if steps := numbered(root):
            return _newest(root, list(steps.values()), is_critic)
    if CONFIG in place.names():
        raise CheckpointError(
            f"{place} is no checkpoint, but a Hugging Face folder. Give it to from_pretrained as "
            "it is, or name the checkpoint that it belongs to."
        )
    raise CheckpointError(
        f"There is no checkpoint at {place}. Name a global_step_N folder of baton's or verl's, "
        "the folder that holds them, or a run folder."
    )


def _open(place: Place, is_critic: bool = False) -> Source | None:
    names = place.names()
    if MANIFEST in names or state_folders(place):
        checkpoint = Checkpoint(place)
        checkpoint.verify()
        return from_checkpoint(checkpoint, is_critic=is_critic)
    if (role := "critic" if is_critic else "actor") in names:
        return _open(place / role)
    if is_critic and place.name != "critic":
        return None
    if "critic" in names:
        raise DamagedCheckpointError(
            f"The checkpoint {place} has no actor. For its critic, name {place / 'critic'}."
        )
    return verl.open_role(place)


def _newest(root: Place, folders: list[Place], is_critic: bool) -> Source:
    for folder in folders:
        try:
            if source := _open(folder, is_critic):
                return source
            role = "critic" if is_critic else "model"
            logger.warning("%s holds no %s. It is passed over.", folder, role)
        except DamagedCheckpointError as error:
            logger.warning("%s It is passed over.", error)
    raise CheckpointError(f"No checkpoint in {root} is whole. Restore one from a copy.")


def _named_by_run(place: Place) -> list[Place]:
    file = place / "config.yaml"
    if file.name not in place.names():
        return []
    try:
        config = parse(file.read(), str(file))
    except ConfigError as error:
        raise CheckpointError(f"{error} Name the folder of checkpoints instead.") from None
    match config:
        case {"checkpoint": {"dir": str(path)}}:
            return [place_of(path)]
    return []
