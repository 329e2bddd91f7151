"""Move weights from a group of trainers to replicas of a sampler, and prove that they arrived."""

from baton.errors import SyncError
from baton.sync.config import CheckpointEngineConfig
from baton.sync.manager import WeightSyncManager
from baton.sync.transports import CheckpointEngine
from baton.sync.workers import WeightReceiver, WeightSender

CheckpointEngineManager = WeightSyncManager  # verl's name

__all__ = [
    "CheckpointEngine",
    "CheckpointEngineConfig",
    "CheckpointEngineManager",
    "SyncError",
    "WeightReceiver",
    "WeightSender",
]
