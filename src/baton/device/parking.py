"""Move tensors' memory to the host and back, leaving the tensors and all their views in place."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Parking:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._on_host = [
            torch.empty(s.nbytes(), dtype=torch.uint8, pin_memory=s.device.type != "cpu")
            for s in self._storages
        ]
        self._is_parked = False

    def park(self) -> None:
        """Until `fetch`, nothing may read the tensors."""
        if not self._is_parked:
            for storage, host in zip(self._storages, self._on_host, strict=True):
                host.untyped_storage().copy_(storage)
                storage.resize_(0)
        self._is_parked = True

    def fetch(self) -> None:
        if self._is_parked:
            for storage, host in zip(self._storages, self._on_host, strict=True):
                storage.resize_(host.nbytes)
                storage.copy_(host.untyped_storage())
        self._is_parked = False
