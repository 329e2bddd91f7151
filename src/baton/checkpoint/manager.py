"""The checkpoint manager, and the notice that rented capacity is about to end."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch

from baton.checkpoint.format import ShardFile
from baton.checkpoint.group import CheckpointGroup, rank_and_size
from baton.checkpoint.parts import (
    ModelPart,
    OptimizerPart,
    Pairs,
    Part,
    Stateful,
    describe,
    get_rng_state,
    load_rng_state,
)
from baton.checkpoint.paths import StoragePath
from baton.checkpoint.reader import Checkpoint
from baton.checkpoint.series import HF_MODEL, Pruner, remove_checkpoint
from baton.checkpoint.storage import LocalPath, storage_path
from baton.checkpoint.writer import BackgroundSave, CheckpointWriter, SaveContents
from baton.device.hardware import free_bytes
from baton.errors import CheckpointError, DamagedCheckpointError, suggestion

logger = logging.getLogger(__name__)

AnyPath = str | os.PathLike[str]
_KEYS = ("save_contents", "load_contents", "async_save")
_DEFAULT = ("model", "optimizer", "extra")
_CHOICES = (*_DEFAULT, "hf_model")
_MLP = "MLP_CURRENT_CAPACITY_BLOCK_EXPIRATION_TIMESTAMP"
_SAGEMAKER = "SAGEMAKER_CURRENT_CAPACITY_BLOCK_EXPIRATION_TIMESTAMP"


class CheckpointManager:
    """Saves and loads a model, its optimizer and other state, atomically and in any layout.

    Every rank creates one, and all make the same calls. One process needs no process group.
    """

    should_save_model = property(lambda self: "model" in self.checkpoint_save_contents)
    should_save_optimizer = property(lambda self: "optimizer" in self.checkpoint_save_contents)
    should_save_extra = property(lambda self: "extra" in self.checkpoint_save_contents)
    should_save_hf_model = property(lambda self: "hf_model" in self.checkpoint_save_contents)
    should_load_model = property(lambda self: "model" in self.checkpoint_load_contents)
    should_load_optimizer = property(lambda self: "optimizer" in self.checkpoint_load_contents)
    should_load_extra = property(lambda self: "extra" in self.checkpoint_load_contents)
    should_load_hf_model = property(lambda self: "hf_model" in self.checkpoint_load_contents)
    get_rng_state = staticmethod(get_rng_state)
    load_rng_state = staticmethod(load_rng_state)

    def __init__(
        self,
        model: Any,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        processing_class: Any = None,
        checkpoint_config: Mapping[str, Any] | Any = None,
    ) -> None:
        self.checkpoint_config = checkpoint_config
        saved, loaded, self.async_save = _read_config(checkpoint_config)
        self.checkpoint_save_contents, self.checkpoint_load_contents = saved, loaded
        self.model, self.optimizer, self.lr_scheduler = model, optimizer, lr_scheduler
        self.processing_class = processing_class
        self.rank, self.world_size = rank_and_size()
        self.previous_saved_paths: list[str] = []
        self.previous_global_step: int | None = None  # for a subclass to keep, as verl's do
        self._registered: dict[str, Stateful] = {}
        self._background, self._pruner = BackgroundSave(), Pruner()

    def register(self, name: str, stateful: Stateful) -> None:
        """Save and load one more thing with `extra`. It has `state_dict` and `load_state_dict`."""
        if name in ("model", "optimizer", "lr_scheduler", *self._registered):
            raise ValueError(f"The name {name!r} is taken. Give the part another.")
        if not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
            raise TypeError(f"The part {name!r} needs the methods state_dict and load_state_dict.")
        self._registered[name] = stateful

    def save_checkpoint(
        self,
        local_path: AnyPath | None,
        hdfs_path: AnyPath | None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
        *,
        interim: bool = False,
    ) -> None:
        """Write a checkpoint to each path that is given. With `async_save`, `wait` ends it.

        Without `max_ckpt_to_keep`, an `interim` one is removed once two later ones exist.
        """
        if global_step < 0 or (max_ckpt_to_keep or 0) < 0:
            raise ValueError("global_step and max_ckpt_to_keep cannot be negative.")
        places, step = self._places(local_path, hdfs_path), int(global_step)
        self.wait()
        with _explaining(f"save step {step}"):
            writer = CheckpointWriter(self._group, self._contents, step, interim)
        write = partial(self._write, writer, places, step, max_ckpt_to_keep)
        if not self.async_save:
            write()
        # transformers, which the export uses, changes torch's globals as it works.
        elif self.should_save_hf_model or not _has_copied(writer.shard):
            self._background.run_here(write)
        else:
            self._background.start(write, writer.abandoned)

    def wait(self) -> None:
        """Return once no save is under way, and raise its error if it failed."""
        self._background.wait()

    def load_checkpoint(
        self,
        local_path: AnyPath | None,
        hdfs_path: AnyPath | None = None,
        del_local_after_load: bool = False,
    ) -> int:
        """Load the first of the paths that verifies, and return its step.

        A checkpoint that is damaged, or of another model, changes nothing.
        """
        first, *others = self._places(local_path, hdfs_path)
        self.wait()
        with _explaining(f"load {first}"):
            try:
                checkpoint = self._verified(first)
            except CheckpointError as error:
                if not others:
                    raise
                if isinstance(error, DamagedCheckpointError) and self.rank == 0:
                    logger.warning("%s Loading %s instead.", error, others[0])
                checkpoint = self._verified(others[0])
            self._load(checkpoint)
            if del_local_after_load and isinstance(checkpoint.place, LocalPath):
                self._group.first(partial(remove_checkpoint, checkpoint.place))
        return checkpoint.manifest.step

    @staticmethod
    def checkpath(local_path: AnyPath | None, hdfs_path: AnyPath | None) -> tuple[bool, AnyPath]:
        """Whether there is a local path, and the first path that there is."""
        path = hdfs_path if local_path is None else local_path
        if path is None:
            raise ValueError("local_path and hdfs_path are both None. Give at least one.")
        return local_path is not None, path

    def remove_previous_save_local_path(self, path: AnyPath | Sequence[AnyPath]) -> None:
        """Remove one folder or several. Missing ones are no error."""
        for each in [path] if isinstance(path, str | os.PathLike) else path:
            place = self._places(each, None)[0]
            with _explaining(f"remove {place}"):
                remove_checkpoint(place)
                place.remove()

    def ensure_checkpoint_capacity(self, max_ckpt_to_keep: int | None) -> None:
        """Before a subclass's own save: leave room for one more, but never remove the newest."""
        if max_ckpt_to_keep and max_ckpt_to_keep > 1:
            self._keep_newest(max_ckpt_to_keep - 1)

    def register_checkpoint(self, new_path: AnyPath, max_ckpt_to_keep: int | None) -> None:
        """After a subclass's own save: note its folder, and remove the oldest beyond the limit."""
        place = self._places(new_path, None)[0]
        # A folder that is saved again must not go as an old one.
        others = [path for path in self.previous_saved_paths if storage_path(path) != place]
        self.previous_saved_paths = [*others, str(place)]
        if max_ckpt_to_keep and max_ckpt_to_keep > 0:
            self._keep_newest(max_ckpt_to_keep)

    def _keep_newest(self, count: int) -> None:
        self.remove_previous_save_local_path(self.previous_saved_paths[:-count])
        self.previous_saved_paths = self.previous_saved_paths[-count:]

    @cached_property
    def _group(self) -> CheckpointGroup:
        group = CheckpointGroup()
        self.rank, self.world_size = group.rank, group.size
        return group

    @cached_property
    def _description(self) -> dict[str, bytes]:
        return describe(self.model, self.processing_class) if self.rank == 0 else {}

    def _places(self, local_path: AnyPath | None, hdfs_path: AnyPath | None) -> list[StoragePath]:
        self.checkpath(local_path, hdfs_path)
        if "" in (local_path, hdfs_path):
            raise ValueError("A checkpoint's path is empty. Name a folder, or give None.")
        return [storage_path(path) for path in (local_path, hdfs_path) if path is not None]

    def _part_for(self, stateful: Any) -> Part:
        if isinstance(stateful, torch.nn.Module):
            return ModelPart(stateful)
        if not isinstance(stateful, torch.optim.Optimizer):
            return Part(stateful)
        return OptimizerPart(stateful, (self.model, *self._registered.values()))

    def _parts(self, model: bool, optimizer: bool, extra: bool) -> dict[str, Part]:
        parts: dict[str, Part] = {}
        if model and self.model is not None:
            parts["model"] = ModelPart(self.model)
        if optimizer and self.optimizer is not None:
            parts["optimizer"] = self._part_for(self.optimizer)
        if extra and self.lr_scheduler is not None:
            parts["lr_scheduler"] = Part(self.lr_scheduler)
        if extra:
            parts |= {name: self._part_for(each) for name, each in self._registered.items()}
        return parts

    def _contents(self) -> SaveContents:
        weights = self.should_save_model or self.should_save_hf_model
        parts = self._parts(weights, self.should_save_optimizer, self.should_save_extra)
        states = {name: part.state() for name, part in parts.items()}
        return states, self.get_rng_state() if self.should_save_extra else None, self._description

    def _write(
        self, writer: CheckpointWriter, places: list[StoragePath], step: int, keep: int | None
    ) -> None:
        for place in places:
            with _explaining(f"save step {step} to {place}", " Earlier checkpoints are untouched."):
                writer.write(place)
                if self.should_save_hf_model:
                    self._group.first(partial(_add_hf_model, place))
            others = [storage_path(p) for p in self.previous_saved_paths if p != str(place)]
            gone = self._group.first(partial(self._pruner.after_save, place, step, keep, others))
            self.previous_saved_paths = [str(p) for p in (*others, place) if p not in gone]

    def _verified(self, place: StoragePath) -> Checkpoint:
        def verify_share() -> None:
            try:
                checkpoint.verify(self._group.rank, self._group.size)
                _ = checkpoint.parts  # a rank's share of the files may be empty
            except FileNotFoundError as error:
                raise CheckpointError(
                    f"Rank {self.rank} does not find {place} ({error}). Load from a folder that "
                    "all nodes share, or from remote storage."
                ) from error

        try:
            checkpoint = self._group.first(partial(Checkpoint, place))
            self._group.all(verify_share)
        except DamagedCheckpointError:
            self._pruner.damaged.add(place)
            raise
        return checkpoint

    def _load(self, checkpoint: Checkpoint) -> None:
        parts = self._parts(
            self.should_load_model, self.should_load_optimizer, self.should_load_extra
        )
        pairs: Pairs = {}
        endings = []

        def prepare(name: str) -> None:
            if name not in checkpoint.parts:
                content = name if name in ("model", "optimizer") else "extra"
                raise CheckpointError(
                    f"The checkpoint {checkpoint.place} holds no {name}. Leave {content} out of "
                    "load_contents."
                )
            endings.append(parts[name].prepare(checkpoint.part(name), pairs))

        def restore_random_state() -> None:
            if self.should_load_extra and (state := checkpoint.random_state(self.rank)):
                self.load_rng_state(state)

        # The ranks agree after each part, as the next may call collectives that need them all.
        for name in parts:
            self._group.all(partial(prepare, name))
        with _explaining(f"load {checkpoint.place}", " It is half loaded, so load it again."):
            self._group.all(lambda: checkpoint.fill(list(pairs.values())))
            for ending in (*endings, restore_random_state):
                self._group.all(ending)


def is_capacity_ending(
    max_steps_duration: float, save_ckpt_duration: float = 60, redundant_time: float = 0
) -> bool:
    """Whether the rented capacity block ends within the sum of these seconds.

    The two clouds' variables are read as verl reads them, which differs at the edges.
    """
    needed = max_steps_duration + save_ckpt_duration + redundant_time
    if text := os.environ.get(_MLP):
        try:
            return max_steps_duration > 0 and 0 < float(text) - time.time() <= needed
        except ValueError:
            return False
    if text := os.environ.get(_SAGEMAKER):
        try:
            return int(text) - time.time() < needed
        except ValueError:
            raise ValueError(
                f"{_SAGEMAKER} is {text!r}. Set it to whole seconds since 1970, or unset it."
            ) from None
    return False


def _read_config(config: Any) -> tuple[list[str], list[str], bool]:
    """The values of `_KEYS`, from None, a mapping, or an object that has them as attributes."""
    is_mapping, contents = isinstance(config, Mapping), []
    given = {key: config.get(key) if is_mapping else getattr(config, key, None) for key in _KEYS}
    for key in ("save_contents", "load_contents"):
        names: Any = _DEFAULT if given[key] is None else given[key]
        contents.append([names] if isinstance(names, str) else list(names))
        for name in contents[-1]:
            if name not in _CHOICES:
                raise CheckpointError(
                    f"{key} names {name!r}, which is none of {', '.join(_CHOICES)}."
                    f"{suggestion(str(name), _CHOICES)}"
                )
    for key in config if is_mapping else ():
        # verl's own configs have further keys, so only a near miss is a mistake.
        if key not in _KEYS and (hint := suggestion(key, _KEYS)):
            raise CheckpointError(f"checkpoint_config has the unknown key {key}.{hint}")
    return contents[0], contents[1], bool(given["async_save"])


def _has_copied(shard: ShardFile) -> bool:
    """Take a snapshot, if host memory has room for it."""
    if shard.nbytes > free_bytes(torch.device("cpu")) / 2:
        return False
    try:
        shard.snapshot()
    except (MemoryError, OSError):  # the other ranks go on, and would wait for this one
        return False
    return True


def _add_hf_model(place: StoragePath) -> None:
    from baton.checkpoint.export.folder import replace_model  # imports transformers

    replace_model(Checkpoint(place), place / HF_MODEL)


@contextmanager
def _explaining(task: str, comfort: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot {task}: {error}.{comfort}") from error
