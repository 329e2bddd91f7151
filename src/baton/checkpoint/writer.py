"""One save, from the plan of who writes what to the manifest that commits it."""

import atexit
import concurrent.futures.thread  # noqa: F401 (its exit hook must be older than ours)
import json
import logging
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from threading import Event, Thread
from time import monotonic
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan
from torch.distributed.checkpoint.planner import WriteItemType
from xxhash import xxh3_128_hexdigest

from baton.checkpoint.format import (
    DTYPES,
    MANIFEST,
    FileInfo,
    Manifest,
    ShardFile,
    TensorChunk,
    TensorTable,
    encode,
    new_state_folder,
    read_manifest,
    shard_name,
    state_folders,
    write_file,
)
from baton.checkpoint.group import CheckpointGroup
from baton.checkpoint.storage import LocalPath, StoragePath
from baton.errors import CheckpointError, DamagedCheckpointError

STATE = "state.json"
DESCRIPTION = "description/"  # the model's config and tokenizer
_SMALL_BYTES = 2**20


@dataclass(frozen=True, slots=True, kw_only=True)
class Contents:
    parts: Mapping[str, Any]  # state dicts. Rank 0 speaks for all but their sharded tensors
    random: Mapping[str, Any] | None  # each rank's own
    description: Mapping[str, bytes]


class CheckpointWriter:
    """All ranks create it together, and then call `write` together, on any thread."""

    def __init__(
        self, peers: CheckpointGroup, collect: Callable[[], Contents], step: int, interim: bool
    ) -> None:
        self._peers, self._step, self._interim = peers, step, interim
        self.abandoned = Event()
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        table = TensorTable()

        def propose() -> SavePlan:
            contents = collect()
            self._parts = {name: encode(v, name, table) for name, v in contents.parts.items()}
            self._random = encode(contents.random, "random")
            self._description = contents.description
            self._tensors = {
                name: {"dtype": DTYPES.get(tensor.dtype), "shape": tuple(tensor.size())}
                for name, tensor in table.items()
            }
            planner.set_up_planner(dict(table), is_coordinator=peers.rank == 0)
            # Small tensors, such as a norm's running mean, may differ, and rank 0's then count.
            items = [
                item
                for item in planner.create_local_plan().items
                if peers.rank == 0
                or item.type is WriteItemType.SHARD
                or table[item.index.fqn].nbytes > _SMALL_BYTES
            ]
            digests = {name: _digest(tree) for name, tree in self._parts.items()}
            return SavePlan(items, planner_data=(self._tensors, digests))

        def assign(plans: list[SavePlan]) -> list[tuple[str, list[Any]]]:
            """A chunk that several ranks hold is written by one of them."""
            _check_alike([plan.planner_data[0] for plan in plans])
            _warn_unlike([plan.planner_data[1] for plan in plans])
            folder = new_state_folder()
            return [(folder, plan.items) for plan in planner.create_global_plan(plans)[0]]

        def gather_chunks() -> None:
            chunks = []
            for item in items:
                values = planner.resolve_data(item)
                assert isinstance(values, Tensor)
                chunks.append(
                    TensorChunk(item.index.fqn, tuple(item.index.offset), values.detach())
                )
            self.shard = ShardFile(chunks)

        self._folder, items = peers.decide(propose, assign)
        peers.all(gather_chunks)

    def write(self, place: StoragePath) -> None:
        """On return the checkpoint is whole. On failure, what was at `place` is as it was."""
        self._peers.first(partial(_clear, place))
        self._is_in_doubt = False
        try:
            self._peers.decide(partial(self._write_shard, place), partial(self._commit, place))
        except (OSError, CheckpointError):
            self._tidy(place)
            raise
        self._tidy(place)

    def _tidy(self, place: StoragePath) -> None:
        """All ranks wait for it, or one could find a folder that is about to go."""

        def work() -> None:
            if not self._is_in_doubt:
                _remove_unused(place)
                place.remove_if_empty()

        with suppress(OSError, CheckpointError):
            self._peers.first(work)

    def _write_shard(self, place: StoragePath) -> tuple[FileInfo, list[Any], Any]:
        def pieces() -> Iterator[bytes | memoryview]:
            for piece in self.shard.pieces():
                if self.abandoned.is_set():
                    raise CheckpointError(f"The save to {place} was abandoned.")
                yield piece

        info = write_file(place / self._folder / shard_name(self._peers.rank), pieces)
        return info, self.shard.contents(), self._random

    def _commit(
        self, place: StoragePath, written: list[tuple[FileInfo, list[Any], Any]]
    ) -> list[None]:
        folder, files, chunks = place / self._folder, {}, defaultdict(list)
        for rank, (info, contents, _) in enumerate(written):
            _check_arrived(folder / shard_name(rank), info, rank)
            files[shard_name(rank)] = info
            for name, chunk in contents:
                if all(chunk["shape"]):
                    chunks[name].append({"rank": rank, **chunk})
        state = {
            "parts": self._parts,
            "random": [random for *_, random in written if random is not None],
            "tensors": {name: {**t, "chunks": chunks[name]} for name, t in self._tensors.items()},
        }
        small = {f"{DESCRIPTION}{name}": data for name, data in self._description.items()}
        small[STATE] = json.dumps(state, separators=(",", ":")).encode()
        for name, data in small.items():
            files[name] = write_file(folder / name, partial(iter, [data]))
        manifest = Manifest(
            step=self._step, interim=self._interim, folder=self._folder, files=files
        ).to_bytes()
        write_file(folder / MANIFEST, lambda: [manifest])
        # A request that seems to have failed may still arrive, and then needs its files.
        self._is_in_doubt = not isinstance(place, LocalPath)
        (place / MANIFEST).put(manifest)
        self._is_in_doubt = False
        return [None] * len(written)


def _clear(place: StoragePath) -> None:
    """Free the room of killed saves."""
    if state_folders(place):
        return _remove_unused(place)
    try:
        read_manifest(place)
    except DamagedCheckpointError:
        raise CheckpointError(
            f"{place / MANIFEST} is not a checkpoint's, and a save would replace it. Save to "
            "another folder."
        ) from None


def _remove_unused(place: StoragePath) -> None:
    """The state folders that the manifest does not name."""
    try:
        manifest = read_manifest(place)
    except DamagedCheckpointError:
        return  # any of them may be the one
    for name in state_folders(place):
        if manifest is None or name != manifest.folder:
            (place / name).remove()


def _check_alike(tensors: list[dict[str, Any]]) -> None:
    for rank, theirs in enumerate(tensors):
        if theirs != tensors[0]:
            name = next(n for n in theirs | tensors[0] if theirs.get(n) != tensors[0].get(n))
            raise CheckpointError(
                f"Ranks 0 and {rank} disagree on {name}: {tensors[0].get(name, 'absent')} and "
                f"{theirs.get(name, 'absent')}. Each tensor must be the same on all ranks, or a "
                "DTensor."
            )


def _digest(tree: Any) -> str:
    return xxh3_128_hexdigest(json.dumps(tree, sort_keys=True).encode())


def _warn_unlike(digests: list[dict[str, str]]) -> None:
    for name, digest in digests[0].items():
        if any(theirs.get(name) != digest for theirs in digests):
            warnings.warn(
                f"The ranks' states of {name} differ. Rank 0's is saved, and all ranks will load "
                "it. Have state_dict() give every rank's, if each needs its own.",
                stacklevel=1,
            )


def _check_arrived(file: StoragePath, info: FileInfo, rank: int) -> None:
    file.parent.names()  # refreshes what a network file system has cached
    with suppress(FileNotFoundError):
        if file.size() == info.size:
            return
    raise CheckpointError(
        f"Rank {rank} wrote {file}, but rank 0 does not find it whole. Save to a folder that all "
        "nodes share, or to remote storage."
    )



logger = logging.getLogger(__name__)

_NAME = "baton-checkpoint"


def _join_all() -> None:
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join()


# Python shuts its thread pools before it waits for threads, and storage drivers need them.
threading._register_atexit(_join_all)  # type: ignore[attr-defined]


class BackgroundSave:
    def __init__(self) -> None:
        self.seconds = 0.0  # that the latest work took
        self._thread: Thread | None = None
        self._abandoned = Event()
        self._error: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, work: Callable[[], None], abandoned: Event) -> None:
        """Python waits for the thread at exit. `work` gives up when `abandoned` is set."""
        self._abandoned = abandoned
        self._thread = Thread(target=self.run_here, args=(work,), name=_NAME)
        self._thread.start()

    def run_here(self, work: Callable[[], None]) -> None:
        """An error waits for `wait` here too, as it does on the ranks that use a thread."""
        start = monotonic()
        try:
            work()
        except Exception as error:
            self._error = error
            atexit.register(self._complain)
        self.seconds = monotonic() - start

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self._thread, error, self._error = None, self._error, None
        if error is not None:
            atexit.unregister(self._complain)
            raise error

    def abandon(self) -> None:
        self._abandoned.set()
        try:
            self.wait()
        except Exception:
            logger.debug("An abandoned save has ended.", exc_info=True)

    def _complain(self) -> None:
        logger.error("The last checkpoint was not saved. %s", self._error)
