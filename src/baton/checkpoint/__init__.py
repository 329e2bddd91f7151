"""Atomic checkpoints that any number of ranks can read, in a folder or on remote storage."""

from baton.checkpoint.expiry import should_save_ckpt_esi
from baton.checkpoint.manager import CheckpointManager
from baton.checkpoint.series import find_latest_ckpt_path, get_checkpoint_tracker_filename
from baton.errors import CheckpointError

BaseCheckpointManager = CheckpointManager  # verl's name, for subclasses

__all__ = [
    "BaseCheckpointManager",
    "CheckpointError",
    "CheckpointManager",
    "find_latest_ckpt_path",
    "get_checkpoint_tracker_filename",
    "should_save_ckpt_esi",
]
