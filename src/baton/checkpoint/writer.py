"""One save, from the plan of who writes what to the manifest that commits it."""

import atexit
import concurrent.futures.thread  # noqa: F401 (its exit hook must be older than ours)
import json
import logging
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan
from torch.distributed.checkpoint.planner import WriteItemType
from xxhash import xxh3_128, xxh3_128_hexdigest

from baton.checkpoint.format import (
    DESCRIPTION,
    DTYPES,
    MANIFEST,
    STATE,
    FileInfo,
    Manifest,
    ShardFile,
    TensorTable,
    encode,
    new_state_folder,
    read_manifest,
    shard_name,
    state_folders,
)
from baton.checkpoint.group import CheckpointGroup
from baton.checkpoint.paths import Pieces, StoragePath
from baton.checkpoint.storage import LocalPath
from baton.errors import CheckpointError, DamagedCheckpointError
from baton.support.aio import in_thread
from baton.support.retry import report_progress

logger = logging.getLogger(__name__)

_THREAD = "baton-checkpoint"
_SMALL_BYTES = 2**20
# The parts' state dicts, this rank's random state, and the model's config and tokenizer files.
SaveContents = tuple[Mapping[str, Any], Mapping[str, Any] | None, Mapping[str, bytes]]


class CheckpointWriter:
    """Writes one state to any number of places. Rank 0 speaks for all but sharded tensors.

    All ranks create it together, and then call `write` together, on any thread.
    """

    def __init__(
        self, group: CheckpointGroup, collect: Callable[[], SaveContents], step: int, interim: bool
    ) -> None:
        self._group, self._step, self._interim = group, step, interim
        self.abandoned = threading.Event()
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        table = TensorTable()

        def propose() -> SavePlan:
            parts, random, self._description = collect()
            self._parts = {name: encode(state, name, table) for name, state in parts.items()}
            self._random = encode(random, "random")
            self._tensors = {
                name: {"dtype": DTYPES.get(tensor.dtype), "shape": tuple(tensor.size())}
                for name, tensor in table.items()
            }
            planner.set_up_planner(dict(table), is_coordinator=group.rank == 0)
            # Small tensors, such as a norm's running mean, may differ, and rank 0's then count.
            items = [
                item
                for item in planner.create_local_plan().items
                if group.rank == 0
                or item.type is WriteItemType.SHARD
                or table[item.index.fqn].nbytes > _SMALL_BYTES
            ]
            texts = {name: json.dumps(tree, sort_keys=True) for name, tree in self._parts.items()}
            digests = {name: xxh3_128_hexdigest(text.encode()) for name, text in texts.items()}
            return SavePlan(items, planner_data=(self._tensors, digests))

        def assign(plans: list[SavePlan]) -> list[tuple[str, list[Any]]]:
            """A chunk that several ranks hold is written by one of them."""
            _compare_ranks(*zip(*(plan.planner_data for plan in plans), strict=True))
            folder = new_state_folder()
            return [(folder, plan.items) for plan in planner.create_global_plan(plans)[0]]

        def gather_chunks() -> None:
            chunks = []
            for item in items:
                values = planner.resolve_data(item)
                assert isinstance(values, Tensor)
                chunks.append((item.index.fqn, tuple(item.index.offset), values.detach()))
            self.shard = ShardFile(chunks)

        self._folder, items = group.decide(propose, assign)
        group.all(gather_chunks)

    def write(self, place: StoragePath) -> None:
        """Write and commit the checkpoint. On failure, what was at `place` is as it was."""
        self._group.first(partial(_clear, place))
        self._is_in_doubt = False
        try:
            self._group.decide(partial(self._write_shard, place), partial(self._commit, place))
        except (OSError, CheckpointError):
            self._tidy(place)
            raise
        self._tidy(place)

    def _tidy(self, place: StoragePath) -> None:
        """Remove what is unused. All ranks wait, or one could find a folder that is about to go."""

        def work() -> None:
            if not self._is_in_doubt:
                _remove_unused(place)
                place.remove_if_empty()

        with suppress(OSError, CheckpointError):
            self._group.first(work)

    def _write_shard(self, place: StoragePath) -> tuple[FileInfo, list[Any], Any]:
        def pieces() -> Iterator[bytes | memoryview]:
            for piece in self.shard.pieces():
                if self.abandoned.is_set():
                    raise CheckpointError(f"The save to {place} was abandoned.")
                yield piece

        info = _write_file(place / self._folder / shard_name(self._group.rank), pieces)
        return info, self.shard.index, self._random

    def _commit(self, place: StoragePath, written: list[Any]) -> list[None]:
        """On rank 0, with what `_write_shard` returned on each rank."""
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
            files[name] = _write_file(folder / name, partial(iter, [data]))
        manifest = Manifest(self._step, self._interim, self._folder, files).to_bytes()
        _write_file(folder / MANIFEST, lambda: [manifest])
        # A request that seems to have failed may still arrive, and then needs its files.
        self._is_in_doubt = not isinstance(place, LocalPath)
        (place / MANIFEST).put(manifest)
        self._is_in_doubt = False
        return [None] * len(written)


def _write_file(place: StoragePath, pieces: Pieces) -> FileInfo:
    """Write a file, and return its size and checksum."""
    info = FileInfo(0, "")

    def measured() -> Iterator[bytes | memoryview]:
        nonlocal info
        digest, size = xxh3_128(), 0
        for piece in pieces():
            digest.update(piece)
            size += len(piece)
            report_progress()
            yield piece
        info = FileInfo(size, digest.hexdigest())

    place.write(measured)
    return info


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


def _compare_ranks(tensors: Sequence[dict[str, Any]], digests: Sequence[dict[str, str]]) -> None:
    """Refuse tensors of unlike shapes, and warn of unlike numbers beside them."""
    for rank, theirs in enumerate(tensors):
        if theirs != tensors[0]:
            name = next(n for n in theirs | tensors[0] if theirs.get(n) != tensors[0].get(n))
            raise CheckpointError(
                f"Ranks 0 and {rank} disagree on {name}: {tensors[0].get(name, 'absent')} and "
                f"{theirs.get(name, 'absent')}. Each tensor must be the same on all ranks, or a "
                "DTensor."
            )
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


def _join_all() -> None:
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join()


# Python shuts its thread pools before it waits for threads, and storage drivers need them.
threading._register_atexit(_join_all)  # type: ignore[attr-defined]


class BackgroundSave:
    """A save that goes on after the call which began it has returned."""

    def __init__(self) -> None:
        self.seconds = 0.0  # that the latest work took
        self._ended: Future[None] | None = None
        self._abandoned = threading.Event()
        self._error: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return self._ended is not None and not self._ended.done()

    def start(self, work: Callable[[], None], abandoned: threading.Event) -> None:
        """Run `work` on a thread, which Python awaits at exit. It gives up at `abandoned`."""
        self._abandoned = abandoned
        self._ended = in_thread(partial(self.run_here, work), _THREAD)

    def run_here(self, work: Callable[[], None]) -> None:
        """Run `work` now. Its error waits for `wait`, as on the ranks that use a thread."""
        start = monotonic()
        try:
            work()
        except Exception as error:
            self._error = error
            atexit.register(self._complain)
        self.seconds = monotonic() - start

    def wait(self) -> None:
        if self._ended is not None:
            self._ended.result()
        self._ended, error, self._error = None, self._error, None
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
