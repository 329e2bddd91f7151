"""Read the folder in which verl's FSDP back end saves one role, such as `global_step_N/actor`.

It runs no code from the files, and needs no process group. torch's `weights_only` unpickler builds
the tensors, and each class of `torch.distributed` that a file names is replaced by a stand-in.
"""

import json
import math
import pickle
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, serialization

from baton.checkpoint.export.source import CONFIG, ExportSource, LazyTensor
from baton.checkpoint.format import PIECE_BYTES
from baton.checkpoint.paths import StoragePath
from baton.checkpoint.storage import LocalPath
from baton.errors import CheckpointError, DamagedCheckpointError

_RANK_FILE = re.compile(r"model_world_size_([1-9]\d*)_rank_\d+\.pt")
_LORA_META = "lora_train_meta.json"
_NOT_DESCRIPTION = (".pt", ".bin", ".safetensors", ".index.json", "fsdp_config.json", _LORA_META)


class StandIn:
    """Stands for an object of `torch.distributed`, and only keeps its pickled state."""

    state: Any = None

    def __new__(cls, *_: Any) -> Self:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.state = state


class TensorStandIn(Tensor):
    """Stands for a DTensor or a ShardedTensor, with the whole tensor's shape and no values."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def open_role(place: StoragePath) -> ExportSource | None:
    """The verified model, or None if the folder is not verl's."""
    names = place.names()
    sizes = {int(match[1]) for name in names if (match := _RANK_FILE.fullmatch(name))}
    if not sizes:
        _explain_other_layouts(place, names)
        return None
    if not isinstance(place, LocalPath):
        raise CheckpointError(
            f"{place} is a checkpoint of verl's, which baton reads only from a local folder. Copy "
            "it to one; its optim_* files are not needed."
        )
    if len(sizes) > 1:
        raise CheckpointError(
            f"{place} holds the files of saves by {' and '.join(map(str, sorted(sizes)))} ranks. "
            "Move away the model_world_size_* files that you do not want."
        )
    folder, size = Path(place.path), sizes.pop()
    paths = []
    for rank in range(size):
        paths.append(folder / f"model_world_size_{size}_rank_{rank}.pt")
        if not paths[-1].exists():
            raise DamagedCheckpointError(
                f"The checkpoint {place} lacks {paths[-1].name}. If the nodes saved to their own "
                f"disks, copy the files of all {size} ranks into this folder."
            )
    files = _description(folder)
    for path in paths:
        _verify(path)
    return ExportSource(
        place=place,
        description=files,
        weights=_weights(paths),
        dtype="bfloat16",
        lora_scale=_lora_scale(folder),
    )


def _explain_other_layouts(place: StoragePath, names: list[str]) -> None:
    for folder in (place / "huggingface", place / "model" / "huggingface"):
        if any(name.endswith(".safetensors") for name in folder.names()):
            raise CheckpointError(
                f"{place} holds no FSDP shards, but {folder} is a Hugging Face folder already. "
                "Give it to from_pretrained as it is."
            )
    if "dist_ckpt" in (*names, *(place / "model").names()):
        raise CheckpointError(
            f"{place} is a Megatron checkpoint, and of verl's baton reads only those of FSDP. "
            "Merge it with `python -m verl.model_merger merge --backend megatron`."
        )
    if "fsdp_config.json" in names or any("_world_size_" in name for name in names):
        raise DamagedCheckpointError(
            f"The checkpoint {place} holds no model_world_size_* files. Name one that was saved "
            "with model in save_contents."
        )


def _description(role: Path) -> dict[str, bytes]:
    # Some releases of verl put these files beside the shards.
    for folder in (role / "huggingface", role):
        if (folder / CONFIG).exists():
            paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
            return {
                path.relative_to(folder).as_posix(): path.read_bytes()
                for path in sorted(paths)
                if path.is_file() and not path.name.endswith(_NOT_DESCRIPTION)
            }
    raise DamagedCheckpointError(
        f"The checkpoint {role} lacks huggingface/{CONFIG}. Copy the config and tokenizer files of "
        "the model that the run began with into that folder."
    )


def _weights(paths: list[Path]) -> dict[str, LazyTensor]:
    states, weights = [_load(path) for path in paths], {}
    for path, state in zip(paths, states, strict=True):
        if not isinstance(state, dict) or state.keys() != states[0].keys():
            raise CheckpointError(
                f"{path} is not a state dict of the same model as the other ranks' files. Copy "
                "all of them from one save."
            )
    for name in states[0]:
        try:
            weights[name] = _joined([state[name] for state in states])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(
                f"Cannot join the shards of {name} in {paths[0].parent}: {error}. Check that the "
                "files are from one save, or merge them with `python -m verl.model_merger`."
            ) from error
    return weights


def _lora_scale(role: Path) -> Callable[[int], float] | None:
    for path in (role / _LORA_META, role / "lora_adapter" / "adapter_config.json"):
        if path.exists():
            try:
                settings = json.loads(path.read_bytes())
                alpha = float(settings["lora_alpha"])
            except (ValueError, KeyError, TypeError):
                raise CheckpointError(
                    f'{path} gives no lora_alpha. Write the run\'s there, as {{"lora_alpha": 32}}.'
                ) from None
            if alpha:  # verl writes 0 where it does not know
                is_stabilized = settings.get("use_rslora")
                return lambda rank: alpha / (math.sqrt(rank) if is_stabilized else rank)
    return None


def _fields(stand_in: StandIn | TensorStandIn) -> dict[str, Any]:
    """The attributes of the pickled object, be they in its dict or in slots."""
    parts = stand_in.state if isinstance(stand_in.state, tuple) else [stand_in.state]
    return {name: value for part in parts for name, value in (part or {}).items()}


def _verify(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # torch can be told to write none
                    with archive.open(entry) as file:
                        while file.read(PIECE_BYTES):
                            pass
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise DamagedCheckpointError(
            f"The checkpoint {path.parent} is damaged: {path.name} is cut short or does not match "
            f"its checksums ({error})."
        ) from None


def _load(path: Path) -> Any:
    """The tensors' values stay in the file until they are used."""
    try:
        with _allowing_only([]):
            names = serialization.get_unsafe_globals_in_checkpoint(path)
        with _allowing_only([(_stand_in(name, path), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, TypeError, EOFError) as error:
        raise CheckpointError(
            f"{path} is not a state dict that can be read without running code from it. If you "
            "trust it, merge it with `python -m verl.model_merger`."
        ) from error


def _stand_in(name: str, path: Path) -> Any:
    if name == "builtins.getattr":  # how a pickle names a nested class
        return lambda *_: StandIn
    if not name.startswith("torch.distributed."):
        raise CheckpointError(
            f"{path} asks to run {name}, which no FSDP state dict needs, so it is not loaded. If "
            "you trust it, merge it with `python -m verl.model_merger`."
        )
    kind = name.rpartition(".")[2]
    return type(kind, (TensorStandIn if kind in ("DTensor", "ShardedTensor") else StandIn,), {})


@contextmanager
def _allowing_only(allowed: list[Any]) -> Iterator[None]:
    """torch allows its real classes once they are imported, and they would vie with stand-ins."""
    before = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        with serialization.safe_globals([*allowed, StandIn]):
            yield
    finally:
        serialization.add_safe_globals(before)


def _joined(by_rank: Sequence[Any]) -> LazyTensor:
    """The whole weight, or `ValueError` unless the ranks' shards make up exactly one tensor."""
    first = by_rank[0]
    if any((each.shape, each.dtype) != (first.shape, first.dtype) for each in by_rank):
        raise ValueError("the ranks disagree on its shape or dtype")
    if not isinstance(first, TensorStandIn):  # a buffer, or the only rank's weight
        found = iter([((0,) * first.ndim, first)])
    elif type(first).__name__ == "DTensor":
        found = _dtensor_blocks(by_rank)
    else:
        shards = (_fields(shard) for each in by_rank for shard in each.state[0])
        found = ((tuple(_fields(s["metadata"])["shard_offsets"]), s["tensor"]) for s in shards)
    blocks: dict[tuple[int, ...], Tensor] = {}  # by the offset of the first element
    for offset, values in found:
        if values.numel():
            blocks.setdefault(offset, values.detach())  # the others are replicas
    if sum(values.numel() for values in blocks.values()) != first.shape.numel():
        raise ValueError("its shards do not add up to its shape")

    def read(dtype: torch.dtype) -> Tensor:
        whole = torch.empty(first.shape, dtype=dtype, device="cpu")
        for at, values in blocks.items():
            whole[tuple(slice(o, o + n) for o, n in zip(at, values.shape, strict=True))] = values
        return whole

    return LazyTensor(first.dtype, first.shape, read)


def _dtensor_blocks(by_rank: Sequence[Any]) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    specs = [_fields(_fields(each)["_spec"]) for each in by_rank]
    coordinates = [_fields(spec["mesh"])["_coordinate_on_dim"] for spec in specs]
    mesh_shape = [max(along) + 1 for along in zip(*coordinates, strict=True)]
    for each, spec, coordinate in zip(by_rank, specs, coordinates, strict=True):
        offset, shape = [0] * len(each.shape), list(each.shape)
        for placement, index, count in zip(spec["placements"], coordinate, mesh_shape, strict=True):
            if (kind := type(placement).__name__) not in ("Shard", "Replicate"):
                raise ValueError(f"it is placed as {kind}, which FSDP alone does not do")
            if kind == "Shard":
                dim = _fields(placement)["dim"]
                rows = -(-shape[dim] // count)  # the last shards may be short or empty
                offset[dim] += index * rows
                shape[dim] = max(min(rows, shape[dim] - index * rows), 0)
        values = _fields(each)["_local_tensor"]
        if all(shape):
            if list(values.shape) != shape:
                raise ValueError(f"a shard has shape {list(values.shape)}, not {shape}")
            yield tuple(offset), values
