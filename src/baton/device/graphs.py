"""Record a function's kernels once and replay them, which spares Python and each launch."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from baton.device.upload import upload

logger = logging.getLogger(__name__)

_Recording = tuple[torch.cuda.CUDAGraph, Sequence[Tensor], Tensor]


class Replayer:
    """Calls a function of tensors, as a CUDA graph for each set of shapes that comes twice.

    All else that the function reads or writes must stay where it is, and a result lasts only
    until the next call. Without CUDA, or where recording fails, the function is simply called.
    """

    def __init__(self, device: torch.device) -> None:
        self.failed = False
        self._device = device
        self._pool: Any = None
        self._recordings: dict[tuple[torch.Size, ...], _Recording | None] = {}

    def __call__(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self._device.type == "cuda" and not self.failed:
            try:
                return self._replay(function, inputs)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.failed = True
                cause = str(error).splitlines()[0]
                logger.warning("Decoding goes on without CUDA graphs, more slowly: %s", cause)
        return function(*(upload(tensor, self._device) for tensor in inputs))

    def clear(self) -> None:
        """Forget the recordings, because memory that they use is about to be freed."""
        self._recordings.clear()
        self._pool = None

    def _replay(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        shapes = tuple(tensor.shape for tensor in inputs)
        recording = self._recordings.get(shapes)
        if recording is None:
            on_device = [tensor.to(self._device) for tensor in inputs]
            if shapes not in self._recordings:
                self._recordings[shapes] = None
                return _rehearse(function, on_device)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                output = function(*on_device)
            self._pool = graph.pool()  # graphs run one at a time, so they can share memory
            recording = self._recordings[shapes] = graph, on_device, output
        graph, fixed_inputs, output = recording
        for fixed, tensor in zip(fixed_inputs, inputs, strict=True):
            fixed.copy_(tensor.pin_memory(), non_blocking=True)
        graph.replay()
        return output


def _rehearse(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Load the kernels, and raise if the function waits for the device, as no graph can."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            return function(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
