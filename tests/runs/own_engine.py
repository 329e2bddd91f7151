"""A user's own engine, which has no weights but those that it is given."""

from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import torch

from baton.errors import EngineLostError


def _injection():
    """By its path, because a worker of Ray does not have the tests on its import path."""
    spec = spec_from_file_location("injection", Path(__file__).parents[1] / "injection.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


class Engine:
    def __init__(self, settings):
        assert len(settings.devices) == settings.kwargs["devices"]
        self._model, self._sampler = _injection().model_and_native_sampler(settings)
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


class WholeEngine(Engine):
    """It has no stored buffers either."""

    async def begin(self):
        for tensor in self._model.state_dict().values():
            tensor.fill_(torch.nan)

    async def load_buffers(self, buffers):
        for name, values in buffers:
            self._model.get_buffer(name).copy_(values)


class SeeingEngine(Engine):
    takes_images = True
