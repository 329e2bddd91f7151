"""Write an export's files, a tensor at a time."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import torch

from baton.checkpoint.export.layout import Layout
from baton.checkpoint.export.source import CONFIG, Weight
from baton.checkpoint.manifest import PIECE_BYTES
from baton.checkpoint.places import Place
from baton.checkpoint.shards import DTYPES as CODES
from baton.checkpoint.shards import header_bytes
from baton.controller import Worker

logger = logging.getLogger(__name__)


def write(layout: Layout, folder: Place) -> None:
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
