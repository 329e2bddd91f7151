"""The one way from a trained model to a Hugging Face folder."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from baton.checkpoint.export.adapter import adapter_layout
from baton.checkpoint.export.base_reader import BaseReader, find_base
from baton.checkpoint.export.critic import with_own_config
from baton.checkpoint.export.layout import Layout, standalone
from baton.checkpoint.export.on_base import on_base
from baton.checkpoint.export.search import find
from baton.checkpoint.export.skeleton import DTYPES
from baton.checkpoint.export.source import CONFIG, Source, from_checkpoint
from baton.checkpoint.export.writing import write
from baton.checkpoint.places import Place, place_of
from baton.checkpoint.pruning import remove_hf_model
from baton.checkpoint.stored import Checkpoint
from baton.config.models import ADAPTER_CONFIG
from baton.errors import CheckpointError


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
            source = find(place_of(checkpoint), is_critic=critic)
            if source.is_critic:
                source, base = with_own_config(source, base), None
            reader = find_base(source, base, trust_remote_code)
            write(layout_of(source, reader, dtype, trust_remote_code, adapter=adapter), folder)
    except OSError as error:
        raise CheckpointError(f"Cannot export {checkpoint} to {out}: {error}.") from error
    return str(source.place)


def layout_of(
    source: Source,
    reader: BaseReader | None,
    dtype: str | None,
    trust_remote_code: bool,
    *,
    adapter: bool = False,
) -> Layout:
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


def replace_model(checkpoint: Checkpoint, out: Place) -> None:
    """Export what this process has just saved, so that any code in it is the caller's own."""
    source = from_checkpoint(checkpoint)
    remove_hf_model(out, source.files)
    write(standalone(source, None, trust_remote_code=True), out)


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
