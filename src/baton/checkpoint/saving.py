"""One save, from the plan of who writes what to the manifest that commits it."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan

from baton.checkpoint.codec import TensorTable, encode
from baton.checkpoint.manifest import (
    MANIFEST,
    FileInfo,
    Manifest,
    new_state_folder,
    read_manifest,
    state_folders,
    write_file,
)
from baton.checkpoint.peers import Peers
from baton.checkpoint.places import Place
from baton.checkpoint.shards import DTYPES, Chunk, Shard, shard_name
from baton.errors import CheckpointError, DamagedCheckpointError

STATE = "state.json"
DESCRIPTION = "description/"  # the model's config and tokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class Contents:
    parts: Mapping[str, Any]  # state dicts. Rank 0 speaks for all but their sharded tensors
    random: Mapping[str, Any] | None  # each rank's own
    description: Mapping[str, bytes]


class Save:
    """All ranks create it together, and then call `write` together, on any thread."""

    def __init__(
        self, peers: Peers, collect: Callable[[], Contents], step: int, interim: bool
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
            return SavePlan(planner.create_local_plan().items, planner_data=self._tensors)

        def assign(plans: list[SavePlan]) -> list[tuple[str, list[Any]]]:
            """A chunk that several ranks hold is written by one of them."""
            _check_alike([plan.planner_data for plan in plans])
            folder = new_state_folder()
            return [(folder, plan.items) for plan in planner.create_global_plan(plans)[0]]

        def gather_chunks() -> None:
            chunks = []
            for item in items:
                values = planner.resolve_data(item)
                assert isinstance(values, Tensor)
                chunks.append(Chunk(item.index.fqn, tuple(item.index.offset), values.detach()))
            self.shard = Shard(chunks)

        self._folder, items = peers.decide(propose, assign)
        peers.all(gather_chunks)

    def write(self, place: Place) -> None:
        """On return the checkpoint is whole. On failure, what was at `place` is as it was."""
        try:
            self._peers.first(partial(_remove_unused, place))  # frees the room of killed saves
            self._peers.decide(partial(self._write_shard, place), partial(self._commit, place))
        finally:
            if self._peers.rank == 0:
                with suppress(OSError, CheckpointError):
                    _remove_unused(place)
                    place.remove_if_empty()

    def _write_shard(self, place: Place) -> tuple[FileInfo, list[Any], Any]:
        def pieces() -> Iterator[bytes | memoryview]:
            for piece in self.shard.pieces():
                if self.abandoned.is_set():
                    raise CheckpointError(f"The save to {place} was abandoned.")
                yield piece

        info = write_file(place / self._folder / shard_name(self._peers.rank), pieces)
        return info, self.shard.contents(), self._random

    def _commit(self, place: Place, written: list[tuple[FileInfo, list[Any], Any]]) -> list[None]:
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
        (place / MANIFEST).put(manifest)
        return [None] * len(written)


def _remove_unused(place: Place) -> None:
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


def _check_arrived(file: Place, info: FileInfo, rank: int) -> None:
    file.parent.names()  # refreshes what a network file system has cached
    with suppress(FileNotFoundError):
        if file.size() == info.size:
            return
    raise CheckpointError(
        f"Rank {rank} wrote {file}, but rank 0 does not find it whole. Save to a folder that all "
        "nodes share, or to remote storage."
    )
