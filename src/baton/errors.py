"""Errors that a person can act on. Each message gives the cause and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class BatonError(Exception):
    """Base of every error that baton raises on purpose."""


class ConfigError(BatonError):
    """A setting is unknown, makes no sense, or names something that cannot be loaded."""


class DataError(BatonError):
    """A data file or one of its rows cannot be used."""


class RewardError(BatonError):
    """A reward function cannot be loaded or called, or fails too often."""


class AgentError(BatonError):
    """An agent cannot be loaded or called, or asks for something that its episode cannot give."""


class SessionError(BatonError):
    """A call that a `Session` cannot take, which has changed nothing."""


class TrainingError(BatonError):
    """A self-check stopped the run, because going on would give a wrong model."""


class ClusterError(BatonError):
    """A cluster cannot be reached, or has no room for the workers."""


class CheckpointError(BatonError):
    """A checkpoint cannot be written, found or loaded."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint is not whole. An older one may be."""


class DivergedError(TrainingError):
    """The weights no longer give numbers."""


class RunFolderError(TrainingError):
    """A run's folder cannot be written to, as when its disk is full."""


class SyncError(TrainingError):
    """Weights did not reach a sampler whole, or are not the ones that it expects."""


class RolloutsLostError(TrainingError):
    """The node that held some rollouts' tokens is lost."""


class EngineLostError(TrainingError):
    """An inference engine's own process has died or stalled."""


class WorkerError(TrainingError):
    """A worker died, raised or stalled. The message names its rank, the method and the cause."""

    rank: int
    cause: BaseException | None  # what the worker raised, if it did

    @property
    def is_loss(self) -> bool:
        """Whether a process died or stalled, so that a new one may do better."""
        return self.cause is None or isinstance(self.cause, EngineLostError)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the known word nearest to `word`, or "" when none is near."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
