"""Bring the trained model from rank 0 into the run folder."""

import os
import shutil
import uuid
from pathlib import Path

from baton.controller import WorkerGroup
from baton.errors import TrainingError

_PIECE_BYTES = 2**26


def export(group: WorkerGroup, folder: Path) -> None:
    """Write a folder for `from_pretrained`, which replaces an older one only once it is whole."""
    partial, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "old"))
    token = partial / uuid.uuid4().hex
    try:
        for leftover in (partial, old):  # of a killed run
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir()
        token.touch()
        group.gather()
        files = group.execute_rank_zero_sync("export", partial, token.name) or {}
        token.unlink()
        for path, size in files.items():
            target = partial / path.relative_to(os.path.commonpath(files))
            target.parent.mkdir(exist_ok=True)
            with target.open("wb") as file:
                for start in range(0, size, _PIECE_BYTES):
                    file.write(group.execute_rank_zero_sync("read", path, start, _PIECE_BYTES))
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise TrainingError(f"Cannot write the model to {folder}: {error}") from error
