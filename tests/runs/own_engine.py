"""A user's own engine, which has no weights but those that it is given."""

from pathlib import Path

import torch

from baton.errors import EngineLostError
from baton.model import ModelSource, Policy
from baton.sampler import NativeSampler


class Engine:
    def __init__(self, settings):
        assert len(settings.devices) == settings.kwargs["devices"]
        model = ModelSource.open(settings.model).load(settings.dtype, torch.device("cpu"))
        self._model, self._sampler = model, NativeSampler(Policy(model), settings.cache_bytes)
        self._fuse = settings.kwargs.get("dies_once")

    def __getattr__(self, name):
        return getattr(self._sampler, name)

    async def begin(self):
        for weight in self._model.parameters():
            weight.data.fill_(torch.nan)

    async def load(self, weights):
        for name, values in weights:
            self._model.get_parameter(name).data.copy_(values)

    async def wake(self, version):
        if self._fuse and version == 1 and not Path(self._fuse).exists():
            Path(self._fuse).touch()
            raise EngineLostError("The engine's process ended.")
        await self._sampler.wake(version)
