"""What one rank saves and loads."""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from baton.checkpoint import CheckpointManager
from baton.checkpoint.description import describe
from baton.checkpoint.places import place_of
from baton.errors import CheckpointError, ConfigError, DamagedCheckpointError
from baton.learner.descent import Descent
from baton.model.lora import ADAPTER_CONFIG, adapter_config, has_adapter

_SEE_TIMEOUT_S = 10.0  # a network file system may be slow to show a new file


class Saved(NamedTuple):
    seconds: float
    error: str | None


class _Weights:
    """The model's state with float32 masters in place of rounded weights, or its adapter alone."""

    def __init__(self, learner: Descent) -> None:
        self._model, self._optimizer = learner.policy.model, learner.optimizer
        self._whole = learner.policy.whole_weight

    def state_dict(self) -> dict[str, Tensor]:
        state = self._own()
        first = {own: name for name, own in reversed(state.items())}  # tied ones stay one tensor
        views = {own: self._whole(name, own) for own, name in first.items()}
        return {name: views[own] for name, own in state.items()}

    def _own(self) -> dict[str, Tensor]:
        if has_adapter(self._model):
            return dict(self._optimizer.masters)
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

    def __init__(self, learners: Sequence[Descent], tokenizer: Any) -> None:
        learner, *critics = learners
        super().__init__(_Weights(learner), learner.optimizer, processing_class=tokenizer)
        self._whole, self._run = learner.policy.whole.model, _Run()
        self._blocking = Saved(0.0, None)
        self.register("learner", learner)
        self.register("run", self._run)
        for critic in critics:
            self.register("critic", _Weights(critic))
            self.register("critic_optimizer", critic.optimizer)
            self.register("critic_learner", critic)

    @cached_property
    def _description(self) -> dict[str, bytes]:
        if self.rank:
            return {}
        model = self._whole
        adapter = {ADAPTER_CONFIG: adapter_config(model)} if has_adapter(model) else {}
        return describe(model, self.processing_class) | adapter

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
