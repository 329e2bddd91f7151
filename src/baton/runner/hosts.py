"""What every worker of a run does to share its node with the others."""

from transformers.utils import logging as transformers_logging

from baton.controller import Dispatch, Worker, register
from baton.device.hardware import share_host


class HostSharer(Worker):
    @register(Dispatch.DP_COMPUTE)
    def own_process(self, ranks_on_node: int, threads: int | None) -> None:
        """For a worker that is not in the driver's process."""
        share_host(ranks_on_node, threads)
        transformers_logging.disable_progress_bar()
