"""Move weights from a group of trainers to replicas of a sampler, and prove that they arrived."""

from baton.errors import SyncError
from baton.sync.config import CheckpointEngineConfig
from baton.sync.engine import CheckpointEngine
from baton.sync.manager import CheckpointEngineManager
from baton.sync.receiver import WeightReceiver
from baton.sync.sender import WeightSender

__all__ = [
    "CheckpointEngine",
    "CheckpointEngineConfig",
    "CheckpointEngineManager",
    "SyncError",
    "WeightReceiver",
    "WeightSender",
]
