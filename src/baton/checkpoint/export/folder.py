"""The one way from a trained model to a Hugging Face folder."""

import json
import logging
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from baton.checkpoint.export import verl
from baton.checkpoint.export.base import GENERATION, BaseReader, as_json, find_base
from baton.checkpoint.export.layout import ExportLayout, adapter_layout, on_base, standalone
from baton.checkpoint.export.skeleton import DTYPES, read_config
from baton.checkpoint.export.source import CONFIG, CRITIC, ExportSource, LazyTensor, from_checkpoint
from baton.checkpoint.format import DTYPES as CODES
from baton.checkpoint.format import MANIFEST, PIECE_BYTES, header_bytes, state_folders
from baton.checkpoint.reader import Checkpoint
from baton.checkpoint.series import numbered, remove_hf_model
from baton.checkpoint.storage import StoragePath, storage_path
from baton.config.models import ADAPTER_CONFIG
from baton.config.yaml_io import parse
from baton.controller import Worker
from baton.errors import CheckpointError, ConfigError, DamagedCheckpointError
from baton.model.files import ModelFiles, commit_of


def export_model(
    checkpoint: str,
    out: Path,
    *,
    dtype: str | None,
    trust_remote_code: bool,
    adapter: bool = False,
    critic: bool = False,
    base: str | None = None,
) -> str:
    """Write the model to the new or empty folder `out`, and return the checkpoint's path."""
    if dtype is not None and dtype not in DTYPES:
        raise CheckpointError(f"--dtype is {dtype}. Choose one of {', '.join(DTYPES)}.")
    try:
        with _whole_or_nothing(out) as folder:
            source = find_source(storage_path(checkpoint), is_critic=critic)
            if source.is_critic:
                source, base = with_own_config(source, base), None
            reader = find_base(source, base, trust_remote_code)
            write_layout(
                layout_of(source, reader, dtype, trust_remote_code, adapter=adapter), folder
            )
    except OSError as error:
        raise CheckpointError(f"Cannot export {checkpoint} to {out}: {error}.") from error
    return str(source.place)


def layout_of(
    source: ExportSource,
    reader: BaseReader | None,
    dtype: str | None,
    trust_remote_code: bool,
    *,
    adapter: bool = False,
) -> ExportLayout:
    if adapter:
        return adapter_layout(source, reader.base if reader else None, dtype, trust_remote_code)
    if not reader and source.settings and ADAPTER_CONFIG in source.description:
        raise CheckpointError(
            f"{source.place} holds an adapter, which cannot be merged without its base. Name that "
            "with --base, or export with --adapter."
        )
    if not reader:
        return standalone(source, dtype, trust_remote_code)
    layout = on_base(source, reader, dtype, trust_remote_code)
    if ADAPTER_CONFIG not in source.description:
        return layout
    inner = adapter_layout(source, reader.base, None, trust_remote_code)
    return layout.with_folder("adapter", inner)


def replace_model(checkpoint: Checkpoint, out: StoragePath) -> None:
    """Export what this process has just saved, so that any code in it is the caller's own."""
    source = from_checkpoint(checkpoint)
    remove_hf_model(out, source.files)
    write_layout(standalone(source, None, trust_remote_code=True), out)


@contextmanager
def _whole_or_nothing(out: Path) -> Iterator[StoragePath]:
    if out.parts and out.parts[0].endswith(":"):
        raise CheckpointError(f"OUT is a URL ({out}). Export to a local folder, and upload that.")
    out = out.expanduser().resolve()
    if exists := out.exists():
        _check_unused(out)
    # An existing folder may be a mount point or a shell's working folder, so it is not replaced.
    draft = (out if exists else out.parent) / f"{out.name}.partial-{secrets.token_hex(4)}"
    try:
        yield storage_path(draft)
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



logger = logging.getLogger(__name__)


def find_source(place: StoragePath, *, is_critic: bool = False) -> ExportSource:
    """The verified model at `place`, or in the newest whole checkpoint under it."""
    if place.name == "critic" and not place.names():  # as verl's checkpoints have it
        return find_source(place.parent, is_critic=True)
    if source := _open(place, is_critic):
        return source
    for root in (*_named_by_run(place), place / "checkpoints", place):
        if steps := numbered(root):
            return _newest(root, list(steps.values()), is_critic)
    if CONFIG in place.names():
        raise CheckpointError(
            f"{place} is no checkpoint, but a Hugging Face folder. Give it to from_pretrained as "
            "it is, or name the checkpoint that it belongs to."
        )
    raise CheckpointError(
        f"There is no checkpoint at {place}. Name a global_step_N folder of baton's or verl's, "
        "the folder that holds them, or a run folder."
    )


def _open(place: StoragePath, is_critic: bool = False) -> ExportSource | None:
    names = place.names()
    if MANIFEST in names or state_folders(place):
        checkpoint = Checkpoint(place)
        checkpoint.verify()
        return from_checkpoint(checkpoint, is_critic=is_critic)
    if (role := "critic" if is_critic else "actor") in names:
        return _open(place / role)
    if is_critic and place.name != "critic":
        return None
    if "critic" in names:
        raise DamagedCheckpointError(
            f"The checkpoint {place} has no actor. For its critic, name {place / 'critic'}."
        )
    return verl.open_role(place)


def _newest(root: StoragePath, folders: list[StoragePath], is_critic: bool) -> ExportSource:
    for folder in folders:
        try:
            if source := _open(folder, is_critic):
                return source
            role = "critic" if is_critic else "model"
            logger.warning("%s holds no %s. It is passed over.", folder, role)
        except DamagedCheckpointError as error:
            logger.warning("%s It is passed over.", error)
    raise CheckpointError(f"No checkpoint in {root} is whole. Restore one from a copy.")


def _named_by_run(place: StoragePath) -> list[StoragePath]:
    file = place / "config.yaml"
    if file.name not in place.names():
        return []
    try:
        config = parse(file.read(), str(file))
    except ConfigError as error:
        raise CheckpointError(f"{error} Name the folder of checkpoints instead.") from None
    match config:
        case {"checkpoint": {"dir": str(path)}}:
            return [storage_path(path)]
    return []




def with_own_config(source: ExportSource, base: str | None) -> ExportSource:
    """It reads the policy's tokens, so it keeps the policy's tokenizer."""
    files = {n: data for n, data in source.files.items() if n not in (GENERATION, ADAPTER_CONFIG)}
    return replace(source, description=files | (source.under(CRITIC) or _from_start(source, base)))


def _from_start(source: ExportSource, base: str | None) -> dict[str, bytes]:
    """For a checkpoint that does not describe its critic."""
    path = base or source.settings.get("critic.path") or source.settings["model.path"]
    try:
        config = json.loads(ModelFiles(path, commit_of(path)).get(CONFIG).read_bytes())
    except (OSError, ValueError):
        raise CheckpointError(
            f"The critic in {source.place} needs the {CONFIG} of the model that it began as, "
            f"which is not at {path}. Name its present place with --base."
        ) from None
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return {CONFIG: as_json(config | labels | {"dtype": read_config(source).get("dtype")})}




def write_layout(layout: ExportLayout, folder: StoragePath) -> None:
    """config.json comes last, and without it nothing takes the folder for a model."""
    for file, weights in layout.shards.items():
        (folder / file).write(partial(_safetensors, weights))
    for file, path in layout.copies.items():
        if path.is_file():
            (folder / file).write(partial(_pieces, path))
        else:
            logger.warning("%s is gone, so the export lacks it.", path)
    for name in sorted(layout.files, key=lambda name: name == CONFIG):
        (folder / name).put(layout.files[name])


def _pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, PIECE_BYTES), b"")


def _safetensors(weights: Mapping[str, LazyTensor]) -> Iterator[bytes | memoryview]:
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


def _bytes_of(weight: LazyTensor) -> Iterator[bytes]:
    """Copies, so that the last piece does not keep the tensor in memory beside the next."""
    if weight.shape.numel():
        values = weight.read(weight.dtype).contiguous().view(-1)
        for piece in values.as_strided(values.shape, (1,)).view(torch.uint8).split(PIECE_BYTES):
            yield piece.numpy().tobytes()
            Worker.report_progress()
