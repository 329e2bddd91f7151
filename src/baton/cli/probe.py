"""What `baton doctor` asks of each process: its own and the workers'."""

import platform
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Self

from baton import device
from baton.controller import Dispatch, Worker, register

_PACKAGES = {"baton": "baton-rl", "torch": "torch", "transformers": "transformers"}
_ELEMENTS = 2**18


@dataclass(frozen=True, slots=True)
class Facts:
    versions: dict[str, str | None]
    resource: str  # Ray's name for the device that torch uses
    device: str

    @classmethod
    def here(cls) -> Self:
        from baton.device.hardware import Hardware

        versions = {name: installed(package) for name, package in _PACKAGES.items()}
        hardware, module = Hardware.here("auto"), device.get_torch_device()
        text = f"{hardware}, {hardware.free / 2**30:.1f} GiB free"
        if device.get_resource_name() != "CPU":
            text += f" ({module.device_count()} x {module.get_device_name(hardware.device)})"
        versions["Python"] = platform.python_version()
        return cls(versions, device.get_resource_name(), text)


class Probe(Worker):
    @register(Dispatch.ONE_TO_ALL)
    def facts(self) -> Facts:
        return Facts.here()

    @register(Dispatch.ONE_TO_ALL)
    def add_up(self) -> tuple[str, list[int]]:
        """The back end, and the distinct values in the sum of each rank's `rank + 1`."""
        import torch

        from baton.device.hardware import get_device

        values = torch.full((_ELEMENTS,), self.rank + 1, device=get_device())
        torch.distributed.all_reduce(values)
        return device.get_nccl_backend(), sorted(set(values.tolist()))


def installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
