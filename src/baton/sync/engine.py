"""What a back end has to do: carry a bucket of bytes from one member to all the others."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor


class CheckpointEngine(ABC):
    """One member of a transport, built as `cls(**engine_kwargs)`. Rank 0 sends.

    Methods may block: all but `interrupt` run one after another on a thread of their own.
    Packing, checksums and versions are not the engine's concern.
    """

    # These are set before `prepare`.
    rank: int
    world_size: int
    address: str  # where rank 0 may listen; loopback if all members are on one machine
    timeout_s: float  # after which nobody waits for a call any more

    def prepare(self, buffers: Sequence[Tensor]) -> Any:
        """Return what the other members need to reach this one. Each bucket begins a buffer."""
        return None

    def connect(self, members: Sequence[Any]) -> None:  # noqa: B027
        """Join the others. `members` has what each one's `prepare` returned, by rank."""

    @abstractmethod
    def send(self, bucket: Tensor) -> None:
        """Send these bytes to every other member. Return once they may be overwritten."""

    @abstractmethod
    def receive(self, bucket: Tensor) -> None:
        """Fill `bucket`, which has the size of the next one sent."""

    def interrupt(self) -> None:  # noqa: B027
        """From another thread, make a blocked call raise. Otherwise its thread is left behind."""

    def close(self) -> None:  # noqa: B027
        """Free what the engine holds. It is not used again."""
