"""Stored buffers on their way to a user's engine, whose `load` takes parameters only."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from baton.sampler.interface import InferenceEngine


class BufferRouter:
    """Gives them to the engine's `load_buffers`. Without one, it must read the model's files."""

    def __init__(self, engine: InferenceEngine, expected: Mapping[str, Tensor]) -> None:
        self._names = {n for n, tensor in expected.items() if not isinstance(tensor, nn.Parameter)}
        self._engine, self._load_buffers = engine, getattr(engine, "load_buffers", None)
        self.notices: list[str] = []
        if self._names and not self._load_buffers:
            self.notices.append(
                f"The engine has no load_buffers, so it must read the model's {len(self._names)} "
                f"stored buffers, such as {min(self._names)}, from its files. If it starts with "
                "random values, give it that method."
            )

    async def load(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        if weights := [each for each in tensors if each[0] not in self._names]:
            await self._engine.load(weights)
        if self._load_buffers and (buffers := [each for each in tensors if each[0] in self._names]):
            await self._load_buffers(buffers)
