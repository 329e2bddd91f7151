"""The file whose arrival makes a checkpoint exist. docs/checkpoint-format.md describes it."""

import json
import logging
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any, NamedTuple

from xxhash import xxh3_128, xxh3_128_hexdigest

from baton.checkpoint.places import Pieces, Place
from baton.controller import Worker
from baton.errors import CheckpointError, DamagedCheckpointError

logger = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "manifest.json"
PIECE_BYTES = 2**24
_STATE_FOLDER = re.compile(r"state-[0-9a-f]{16}")


class FileInfo(NamedTuple):
    size: int
    checksum: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    step: int
    interim: bool  # goes once two later checkpoints exist
    folder: str
    files: dict[str, FileInfo]

    def to_bytes(self) -> bytes:
        files = {name: info._asdict() for name, info in self.files.items()}
        fields = {"format": FORMAT, "baton": version("baton-rl"), **asdict(self), "files": files}
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1).encode()


def new_state_folder() -> str:
    """Each save has its own, so that it never touches the files of the one that it replaces."""
    return f"state-{int(time.time()):08x}{secrets.token_hex(4)}"


def state_folders(place: Place) -> list[str]:
    """Oldest first. A place that has one was written by baton."""
    return [name for name in place.names() if _STATE_FOLDER.fullmatch(name)]


def read_manifest(place: Place) -> Manifest | None:
    """None where no save has ended."""
    try:
        return _parse((place / MANIFEST).read(), place)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except DamagedCheckpointError:
        # Storage that cannot replace a file at a stroke may have torn it.
        for folder in reversed(state_folders(place)):
            with suppress(FileNotFoundError, DamagedCheckpointError):
                manifest = _parse((place / folder / MANIFEST).read(), place)
                logger.warning("%s is damaged, so its copy is used.", place / MANIFEST)
                return manifest
        raise


def write_file(place: Place, pieces: Pieces) -> FileInfo:
    info = FileInfo(0, "")

    def measured() -> Iterator[bytes | memoryview]:
        nonlocal info
        digest, size = xxh3_128(), 0
        for piece in pieces():
            digest.update(piece)
            size += len(piece)
            Worker.report_progress()
            yield piece
        info = FileInfo(size, digest.hexdigest())

    place.write(measured)
    return info


def checksum_of(place: Place, size: int) -> str:
    digest, buffer = xxh3_128(), memoryview(bytearray(min(size, PIECE_BYTES)))
    with place.reading() as read_into:
        for start in range(0, size, PIECE_BYTES):
            piece = buffer[: size - start]
            read_into(start, piece)
            digest.update(piece)
            Worker.report_progress()
    return digest.hexdigest()


def _parse(data: bytes, place: Place) -> Manifest:
    try:
        fields = json.loads(data)
        # First, or a flipped bit in the format's number would pass for a later release.
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError
        if fields["format"] > FORMAT:
            raise CheckpointError(
                f"The checkpoint {place} has format {fields['format']}, and this baton reads up "
                f"to {FORMAT}. Upgrade baton."
            )
        files = {name: FileInfo(**info) for name, info in fields["files"].items()}
        if not _STATE_FOLDER.fullmatch(fields["folder"]) or any(map(_leads_out, files)):
            raise ValueError
        step, interim, folder = fields["step"], fields["interim"], fields["folder"]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedCheckpointError(
            f"The checkpoint {place} is damaged: {MANIFEST} does not match its checksum."
        ) from None
    return Manifest(step=step, interim=interim, folder=folder, files=files)


def _leads_out(name: str) -> bool:
    return bool({"", ".."} & set(name.split("/")))


def _checksum(fields: dict[str, Any]) -> str:
    return xxh3_128_hexdigest(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
