"""Measures a Parquet or Arrow file before its values are unpacked.

The metadata tell the rows, the values and the size without compression. They do not tell what a
dictionary comes to, whose one long text may stand in every row, so its indices are read too.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.data.allowance import Allowance, is_within_rate

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1\0\0", b"\xff\xff\xff\xff"

_BATCH_ROWS = 4096
_PREFIXED = "DELTA_BYTE_ARRAY"  # a text may repeat the one before it, and only decoding tells
_PREFIXED_BATCH_ROWS = 16


def measure_parquet(name: str, path: Path, allowance: Allowance) -> None:
    from pyarrow import parquet

    metadata = parquet.read_metadata(path)
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    allowance.take(name, rows=sum(group.num_rows for group in groups))
    texts, prefixed, stated = set[int](), set[int](), 0
    for number in range(metadata.num_columns):
        column, chunks = metadata.schema.column(number), [group.column(number) for group in groups]
        values = sum(chunk.num_values for chunk in chunks)
        allowance.take(name, values=values)
        stated += max(sum(c.total_uncompressed_size for c in chunks), values * (column.length or 0))
        if column.physical_type == "BYTE_ARRAY":
            is_prefixed = any(_PREFIXED in chunk.encodings for chunk in chunks)
            (prefixed if is_prefixed else texts).add(number)
    allowance.check(name, bytes=stated)
    rows = _PREFIXED_BATCH_ROWS if prefixed else _BATCH_ROWS
    with parquet.ParquetFile(path, metadata=metadata, read_dictionary=sorted(texts)) as file:
        for number, group in enumerate(groups):  # each has its own dictionaries
            size = 0
            for batch in file.iter_batches(rows, row_groups=[number]):
                size += sum(map(_size, batch.columns))
                allowance.check(name, bytes=size)
                if _is_harmless(group, batch):  # read on, and Arrow would hold all its texts
                    size = max(size, group.total_byte_size)
                    break
            allowance.take(name, bytes=size)


def _is_harmless(group: Any, batch: Any) -> bool:
    """Whether the row group keeps to the rate, even if each text is its dictionary's longest."""
    most = stored = 0
    for number, leaf in enumerate(_leaves(*batch.columns)):
        chunk = group.column(number)
        stored += chunk.total_compressed_size
        if chunk.physical_type == "BYTE_ARRAY":
            lengths = _lengths(leaf)
            longest = lengths.to_numpy().max().item() if lengths else chunk.total_uncompressed_size
            most += longest * chunk.num_values
    return is_within_rate("bytes", most, stored)


def measure_arrow(name: str, path: Path, allowance: Allowance) -> None:
    import pyarrow

    with pyarrow.memory_map(str(path)) as file:
        whole = file.read_buffer()
        is_file = whole[: len(ARROW_FILE)].to_pybytes() == ARROW_FILE
        stream, stated = whole[len(ARROW_FILE) :] if is_file else whole, 0
        for message in pyarrow.ipc.MessageReader.open_stream(stream):
            stated += sum(_unpacked_buffers(message))
            allowance.check(name, bytes=stated)
        for batch in pyarrow.ipc.open_stream(stream):
            allowance.take(name, rows=batch.num_rows)
            allowance.take(name, values=sum(len(leaf) for leaf in _leaves(*batch.columns)))
            allowance.take(name, bytes=sum(map(_size, batch.columns)))


def _leaves(*arrays: Any) -> Iterator[Any]:
    import pyarrow

    for array in arrays:
        if isinstance(array, pyarrow.ExtensionArray):
            yield from _leaves(array.storage)
        elif isinstance(array, pyarrow.StructArray):
            yield from _leaves(*map(array.field, range(array.type.num_fields)))
        elif pyarrow.types.is_nested(array.type) and hasattr(array, "values"):
            yield from _leaves(array.values)
        else:
            yield array


def _size(array: Any) -> int:
    """In bytes, with a dictionary's text counted each time that it is used."""
    size = 0
    for leaf in _leaves(array):
        lengths = _lengths(leaf)
        size += (lengths.take(leaf.indices).sum().as_py() or 0) if lengths else leaf.nbytes
    return size


def _lengths(leaf: Any) -> Any:
    """Those of the texts in its dictionary, or None if it has no such dictionary."""
    import pyarrow
    from pyarrow import compute

    texts = (pyarrow.string(), pyarrow.binary(), pyarrow.large_string(), pyarrow.large_binary())
    if isinstance(leaf, pyarrow.DictionaryArray) and leaf.type.value_type in texts:
        return compute.binary_length(leaf.dictionary).fill_null(0)
    return None


def _unpacked_buffers(message: Any) -> Iterator[int]:
    """Each compressed buffer begins with its size. pyarrow does not show where the buffers are.

    The metadata are FlatBuffers, and the numbers are those of fields in Arrow's Message.fbs.
    """
    data = message.metadata.to_pybytes()

    def follow(place: int) -> int:
        return place + struct.unpack_from("<I", data, place)[0]

    def field(table: int, number: int) -> int:
        """Where the field's table or vector lies, or 0 if it is absent."""
        slots = table - struct.unpack_from("<i", data, table)[0]
        if (slot := 4 + 2 * number) >= struct.unpack_from("<H", data, slots)[0]:
            return 0
        offset = struct.unpack_from("<H", data, slots + slot)[0]
        return offset and follow(table + offset)

    if message.type not in ("record batch", "dictionary"):
        return
    batch = field(follow(0), 2)  # Message.header
    if message.type == "dictionary":
        batch = field(batch, 1)  # DictionaryBatch.data
    if field(batch, 3):  # RecordBatch.compression
        buffers = field(batch, 2)  # RecordBatch.buffers
        for number in range(struct.unpack_from("<I", data, buffers)[0]):
            offset, length = struct.unpack_from("<qq", data, buffers + 4 + 16 * number)
            if length:
                yield max(struct.unpack_from("<q", message.body, offset)[0], length)
