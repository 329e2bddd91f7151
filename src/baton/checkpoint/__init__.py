"""Atomic checkpoints that any number of ranks can read, in a folder or on remote storage."""

from baton.checkpoint.manager import CheckpointManager, is_capacity_ending
from baton.checkpoint.series import find_latest_ckpt_path, get_checkpoint_tracker_filename
from baton.errors import CheckpointError

# verl's names
BaseCheckpointManager = CheckpointManager
should_save_ckpt_esi = is_capacity_ending

__all__ = [
    "BaseCheckpointManager",
    "CheckpointError",
    "CheckpointManager",
    "find_latest_ckpt_path",
    "get_checkpoint_tracker_filename",
    "should_save_ckpt_esi",
]
