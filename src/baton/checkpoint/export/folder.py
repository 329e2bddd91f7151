"""Write a Hugging Face folder, a tensor at a time."""

import json
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards

from baton.checkpoint.export.adapter import with_base, write_adapter
from baton.checkpoint.export.layout import Layout, plan
from baton.checkpoint.export.search import find
from baton.checkpoint.export.skeleton import DTYPES
from baton.checkpoint.export.source import CONFIG, Weight, from_checkpoint
from baton.checkpoint.manifest import PIECE_BYTES
from baton.checkpoint.places import Place, place_of
from baton.checkpoint.shards import DTYPES as CODES
from baton.checkpoint.shards import header_bytes
from baton.checkpoint.stored import Checkpoint
from baton.controller import Worker
from baton.errors import CheckpointError

FILE_BYTES = 50 * 10**9  # as save_pretrained


def export_model(
    checkpoint: str, out: Path, *, dtype: str | None, trust_remote_code: bool, adapter: bool = False
) -> str:
    """Write the model to the new or empty folder `out`, and return the checkpoint's path."""
    if dtype is not None and dtype not in DTYPES:
        raise CheckpointError(f"--dtype is {dtype}. Choose one of {', '.join(DTYPES)}.")
    try:
        with _whole_or_nothing(out) as folder:
            source = find(place_of(checkpoint))
            if adapter:
                write_adapter(source, dtype, Path(str(folder)))
            else:
                _write(plan(with_base(source, trust_remote_code), dtype, trust_remote_code), folder)
    except OSError as error:
        raise CheckpointError(f"Cannot export {checkpoint} to {out}: {error}.") from error
    return str(source.place)


def replace_model(checkpoint: Checkpoint, out: Place) -> None:
    """Export what this process has just saved, so that any code in it is the caller's own."""
    (out / CONFIG).remove()
    out.remove()
    _write(plan(from_checkpoint(checkpoint), None, trust_remote_code=True), out)


@contextmanager
def _whole_or_nothing(out: Path) -> Iterator[Place]:
    if out.parts and out.parts[0].endswith(":"):
        raise CheckpointError(f"OUT is a URL ({out}). Export to a local folder, and upload that.")
    out = out.expanduser().resolve()
    if exists := out.exists():
        _check_unused(out)
    # An existing folder may be a mount point or a shell's working folder, so it is not replaced.
    draft = (out if exists else out.parent) / f"{out.name}.partial-{secrets.token_hex(4)}"
    try:
        yield place_of(draft)
        if exists:
            _check_unused(out, draft)
            for path in sorted(draft.iterdir(), key=lambda path: path.name == CONFIG):
                path.rename(out / path.name)
        else:
            draft.rename(out)  # refuses a folder that has been filled in the meantime
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _check_unused(out: Path, draft: Path | None = None) -> None:
    if not out.is_dir():
        raise CheckpointError(f"{out} is a file. Name a folder that is new or empty.")
    if other := next((path for path in out.iterdir() if path != draft), None):
        raise CheckpointError(f"{out} holds {other.name}. Name a folder that is new or empty.")


def _write(layout: Layout, folder: Place) -> None:
    """config.json comes last, and without it nothing takes the folder for a model."""
    split = split_torch_state_dict_into_shards(
        {n: torch.empty(w.shape, dtype=w.dtype, device="meta") for n, w in layout.weights.items()},
        max_shard_size=FILE_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        (folder / file).write(partial(_safetensors, {name: layout.weights[name] for name in names}))
    files = dict(layout.files)
    if split.is_sharded:
        metadata = {"total_parameters": layout.parameter_count, **split.metadata}
        index = {"metadata": metadata, "weight_map": split.tensor_to_filename}
        text = json.dumps(index, indent=2, sort_keys=True) + "\n"
        files["model.safetensors.index.json"] = text.encode()
    for name in sorted(files, key=lambda name: name == CONFIG):
        (folder / name).put(files[name])


def _safetensors(weights: Mapping[str, Weight]) -> Iterator[bytes | memoryview]:
    """The bytes that the safetensors library would write, had it all tensors in memory."""
    names = sorted(weights, key=lambda name: (-weights[name].dtype.itemsize, name))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        dtype, shape = weights[name].dtype, weights[name].shape
        start, end = end, end + shape.numel() * dtype.itemsize
        header[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    yield header_bytes(header)
    for name in names:
        yield from _bytes_of(weights[name])


def _bytes_of(weight: Weight) -> Iterator[bytes]:
    """Copies, so that the last piece does not keep the tensor in memory beside the next."""
    if weight.shape.numel():
        values = weight.read(weight.dtype).contiguous().view(-1)
        for piece in values.as_strided(values.shape, (1,)).view(torch.uint8).split(PIECE_BYTES):
            yield piece.numpy().tobytes()
            Worker.report_progress()
