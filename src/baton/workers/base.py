"""What every worker of a session does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from transformers.utils import logging as transformers_logging

from baton.controller import Dispatch, Worker, register
from baton.device.hardware import Hardware, share_host
from baton.device.memory import is_out_of_memory
from baton.errors import BatonError, TrainingError

_USUAL_ADVICE = (
    "The device ran out of memory. Set train.recompute=true or train.offload=true, or lower "
    "train.micro_batch_tokens, rollout.cache_mb or rollout.max_response_tokens."
)


class BaseWorker(Worker):
    """A rank that shares its node with others, and frees what it holds when it is told to."""

    def __init__(self) -> None:
        super().__init__()
        self._until_finished = ExitStack()

    @register(Dispatch.ONE_TO_ALL)
    def hardware(self, dtype: str) -> Hardware:
        return Hardware.here(dtype)

    @register(Dispatch.DP_COMPUTE)
    def own_process(self, ranks_on_node: int, threads: int | None) -> None:
        """Take a share of the node's cores, for a worker that is not in the driver's process."""
        share_host(ranks_on_node, threads)
        transformers_logging.disable_progress_bar()

    def finish(self) -> None:
        self._until_finished.close()


@contextmanager
def explaining_memory(
    advice: str = _USUAL_ADVICE, kind: type[BatonError] = TrainingError
) -> Iterator[None]:
    """Turn running out of memory into an error that says what to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise kind(f"{advice}\n{error}") from error
