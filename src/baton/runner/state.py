"""What one rank saves and loads."""

import time
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from baton.checkpoint import CheckpointManager
from baton.checkpoint.description import describe
from baton.checkpoint.places import place_of
from baton.errors import CheckpointError, ConfigError, DamagedCheckpointError
from baton.learner import Learner, Optimizer
from baton.model import Policy

_SEE_TIMEOUT_S = 10.0  # a network file system may be slow to show a new file


class Saved(NamedTuple):
    seconds: float
    error: str | None


class _Weights:
    """The model's state, with each rounded weight's float32 master in its place."""

    def __init__(self, policy: Policy, optimizer: Optimizer) -> None:
        self._model, self._optimizer = policy.model, optimizer

    def state_dict(self) -> dict[str, Tensor]:
        state, masters = self._model.state_dict(keep_vars=True), self._optimizer.masters
        exact = {w: masters[name] for name, w in self._model.named_parameters() if name in masters}
        return {name: exact.get(tensor, tensor) for name, tensor in state.items()}

    def load_state_dict(self, _: object) -> None:
        self._optimizer.round_weights()  # the manager has filled the tensors in place


class _Run(dict[str, Any]):
    """The driver's part, which the driver also reads back."""

    def state_dict(self) -> dict[str, Any]:
        return self

    def load_state_dict(self, _: object) -> None:
        pass


class RankState(CheckpointManager):
    """Failures that all ranks share are returned, as the group is fit to go on after them."""

    def __init__(
        self, policy: Policy, optimizer: Optimizer, learner: Learner, tokenizer: Any
    ) -> None:
        super().__init__(_Weights(policy, optimizer), optimizer, processing_class=tokenizer)
        self._whole, self._run = policy.whole.model, _Run()
        self._blocking = Saved(0.0, None)
        self.register("learner", learner)
        self.register("run", self._run)

    @cached_property
    def _description(self) -> dict[str, bytes]:
        return describe(self._whole, self.processing_class) if self.rank == 0 else {}

    def begin_save(self, run: dict[str, Any], *, blocking: bool, **arguments: Any) -> None:
        self._run.update(run)
        self.async_save, start, failure = not blocking, time.monotonic(), None
        try:
            self.save_checkpoint(**arguments)
        except CheckpointError as error:
            failure = str(error)
        self._blocking = Saved(time.monotonic() - start, failure)

    @property
    def is_saving(self) -> bool:
        return self._background.is_busy

    def end_save(self) -> Saved:
        seconds, failure = self._blocking
        try:
            self.wait()
        except CheckpointError as error:
            failure = str(error)
        return Saved(seconds + self._background.seconds * self.async_save, failure)

    def abandon(self) -> None:
        self._background.abandon()

    def restore(self, path: str) -> str | None:
        """Returns what is wrong, if the checkpoint is damaged."""
        try:
            self.load_checkpoint(path)
        except DamagedCheckpointError as error:
            return str(error)
        return None


def check_shared(probe: str, rank: int) -> None:
    """The driver has put a file into the folder `probe`. This rank must see it, and add its own."""
    folder, deadline = place_of(probe), time.monotonic() + _SEE_TIMEOUT_S
    try:
        while folder.name not in folder.parent.names():
            if time.monotonic() > deadline:
                raise OSError("it does not show the driver's files")
            time.sleep(0.2)
        (folder / str(rank)).put(b"")
    except OSError as error:
        raise ConfigError(
            f"This node cannot use {folder.parent} for checkpoints: {error}. Set output_dir or "
            "checkpoint.dir to a folder that all nodes share, or checkpoint.dir to a URL such as "
            "s3://bucket/run."
        ) from error
