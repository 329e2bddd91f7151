"""Measures a Parquet or Arrow file before its values are unpacked.

The metadata tell the rows, the values and the size without compression. They do not tell what a
dictionary comes to, whose one long text may stand in every row, so its indices are read too.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.data.allowance import Allowance

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1\0\0", b"\xff\xff\xff\xff"

_BATCH_ROWS = 2**16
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
    size, rows = 0, _PREFIXED_BATCH_ROWS if prefixed else _BATCH_ROWS
    with parquet.ParquetFile(path, metadata=metadata, read_dictionary=sorted(texts)) as file:
        for number in range(len(groups)):  # a nested dictionary cannot span two of them
            for batch in file.iter_batches(rows, row_groups=[number]):
                size += sum(map(_size, batch.columns))
                allowance.check(name, bytes=size)
    allowance.take(name, bytes=size)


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
    from pyarrow import compute, types

    size = 0
    for leaf in _leaves(array):
        size += leaf.indices.nbytes if types.is_dictionary(leaf.type) else leaf.nbytes
        if types.is_dictionary(leaf.type) and not types.is_primitive(leaf.type.value_type):
            lengths = compute.binary_length(leaf.dictionary)
            size += compute.sum(lengths.take(leaf.indices)).as_py() or 0
    return size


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
