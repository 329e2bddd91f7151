"""Size limits on data: for one row, and for how far a source's compressed files may unpack.

No ratio alone tells real data from a bomb: rows that share a long system prompt compress as well.
So each measure has a floor, up to which anything goes, and only beyond it a rate. Files are
measured before they are loaded.
"""

import gzip
import lzma
import math
import struct
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.errors import DataError
from baton.images.reading import is_inline

MAX_ROW_CHARS = 16_000_000
MAX_DEPTH = 64
# The floor, and the rate for each stored byte.
LIMITS = {"bytes": (2 * 2**30, 1000), "values": (50_000_000, 100), "rows": (2_000_000, 1)}

# The first bytes of each format.
GZIP, ZIP, PARQUET, _XZ = b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"\xfd7zXZ\x00"
_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_ARROW_CODECS = {b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}

_CHUNK_BYTES = 2**22
_SEPARATORS = b"\n\r,;\t|[{"  # each may begin a value, which takes far more memory than its text
_LONGEST_VALUE = 12 * MAX_ROW_CHARS  # in bytes: JSON may write a character as two escapes
_BATCH_ROWS, _PREFIXED_BATCH_ROWS = 4096, 16
_LEAST_IMAGE = 4096  # smaller ones are not worth telling apart
_PREFIXED = "DELTA_BYTE_ARRAY"  # a text may repeat the one before it, and only decoding tells


def check_limits(origin: str, value: Any) -> None:
    """Refuse a value that is too large, too deep, or holds text that no tokenizer accepts."""
    size, level = 0, [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += _counted(item)
                if not item.isascii():
                    _check_unicode(origin, item)
            elif isinstance(item, dict):
                size += len(item)
                below += item
                below += item.values()
            elif isinstance(item, list | tuple):
                size += len(item)
                below += item
            elif isinstance(item, bytes):
                size += _counted(item)
            if size > MAX_ROW_CHARS:
                raise too_large(origin)
        if not below:
            return
        level = below
    raise too_deep(origin)


def _counted(item: str | bytes) -> int:
    """An image has a limit of its own."""
    return 0 if len(item) > _LEAST_IMAGE and is_inline(item) else len(item)


def too_large(origin: str) -> DataError:
    return DataError(
        f"{origin}: the row has more than {MAX_ROW_CHARS:,} characters, which is the limit. "
        "Remove the row, or move its bulk to a file that the reward function reads."
    )


def too_deep(origin: str) -> DataError:
    return DataError(
        f"{origin}: the row is nested more than {MAX_DEPTH} levels deep, which is the limit. "
        "Flatten or remove it."
    )


def _check_unicode(origin: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"{origin}: the text holds a lone surrogate, {text[error.start]!a}, which is half of "
            "a character such as an emoji. Restore the character or delete this half."
        ) from None


class Allowance:
    """What a source may still unpack to. Its files share one, or each would get the floor."""

    def __init__(self) -> None:
        self._stored = 0
        self._taken: Counter[str] = Counter()

    def credit(self, path: Path) -> None:
        """Count a file as it is stored, and never one that came out of an archive."""
        self._stored += path.stat().st_size

    def left(self, measure: str) -> int:
        return self._limit(measure) - self._taken[measure]

    def check(self, name: str, **amounts: int) -> None:
        for measure, amount in amounts.items():
            if amount > self.left(measure):
                files = "with the files before it, " if self._taken[measure] else ""
                raise DataError(
                    f"{name}: {files}{self._stored:,} bytes unpack to more than "
                    f"{self._limit(measure):,} {measure}, which is the limit for compressed data "
                    "of that size. If the data is what you expect, store it as plain JSON lines."
                )

    def take(self, name: str, **amounts: int) -> None:
        self.check(name, **amounts)
        self._taken.update(amounts)

    def _limit(self, measure: str) -> int:
        floor, rate = LIMITS[measure]
        return max(floor, rate * self._stored)


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def measure_file(name: str, path: Path, allowance: Allowance) -> bool:
    """Measure a file that `datasets` will read with no limit. Say whether it holds other files."""
    start = first_bytes(path)
    if start.startswith(PARQUET):
        measure_parquet(name, path, allowance)
    elif start.startswith((_ARROW_FILE, _ARROW_STREAM)) or name.endswith(".arrow"):
        _measure_arrow(name, path, allowance)
    else:
        return measure_packed(name, path, allowance) > 0
    return False


def measure_packed(name: str, path: Path, allowance: Allowance, stop: float = math.inf) -> int:
    """Unpack a file in pieces for its size, up to beyond `stop`. One that is not packed has 0."""
    size = values = rows = unbroken = 0
    has_quotes = False
    for chunk in _chunks(path):
        separators = len(chunk) - len(chunk.translate(None, _SEPARATORS))
        size, values = size + len(chunk), values + separators
        if size > stop:
            return size
        has_quotes = has_quotes or b'"' in chunk  # from then on, a row may have many lines
        rows += chunk.count(b"\n{" if has_quotes else b"\n")  # the readers count them exactly
        allowance.check(name, bytes=size, values=values, rows=rows)
        if (unbroken := 0 if separators else unbroken + len(chunk)) > _LONGEST_VALUE:
            raise too_large(name)
    allowance.take(name, bytes=size, values=values)
    return size


def _chunks(path: Path) -> Iterator[bytes]:
    """By the first bytes, as the `datasets` library chooses. A size in a header may be false."""
    start = first_bytes(path)
    if start.startswith(GZIP):
        yield from _read(gzip.GzipFile(path))
    elif start.startswith(_XZ):
        with lzma.open(path) as stream:
            yield from _read(stream)
    elif start.startswith(ZIP):
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                yield from _read(archive.open(member))
    elif codec := next((c for magic, c in _ARROW_CODECS.items() if start.startswith(magic)), None):
        import pyarrow

        yield from _read(pyarrow.input_stream(path, compression=codec))


def _read(stream: Any) -> Iterator[bytes]:
    with stream:
        while chunk := stream.read(_CHUNK_BYTES):
            yield chunk


def measure_parquet(name: str, path: Path, allowance: Allowance) -> None:
    """Measure a Parquet file before its values are unpacked.

    The metadata tell the rows, the values and the size without compression. They do not tell what
    a dictionary comes to, whose one long text may stand in every row, so its indices are read too.
    """
    from pyarrow import default_memory_pool, parquet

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
    with open_parquet(path, metadata=metadata, read_dictionary=sorted(texts)) as file:
        for number, group in enumerate(groups):  # each has its own dictionaries
            size, rows = 0, batch_rows(group, _PREFIXED_BATCH_ROWS if prefixed else _BATCH_ROWS)
            for batch in file.iter_batches(rows, row_groups=[number]):
                size += sum(map(_size, batch.columns))
                allowance.check(name, bytes=size)
                if _is_harmless(group, batch):  # read on, and Arrow would hold all its texts
                    size = max(size, group.total_byte_size)
                    break
            allowance.take(name, bytes=size)
    default_memory_pool().release_unused()


def open_parquet(path: Path, **options: Any) -> Any:
    """It is read a page at a time, and not a row group, which may hold all of a set's images."""
    from pyarrow import parquet

    return parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20, **options)


def batch_rows(group: Any, most: int) -> int:
    """So many of a row group's rows take a few megabytes."""
    return max(min(_CHUNK_BYTES * group.num_rows // max(group.total_byte_size, 1), most), 1)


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
    return most <= LIMITS["bytes"][1] * stored


def _measure_arrow(name: str, path: Path, allowance: Allowance) -> None:
    import pyarrow

    with pyarrow.memory_map(str(path)) as file:
        whole = file.read_buffer()
        is_file = whole[: len(_ARROW_FILE)].to_pybytes() == _ARROW_FILE
        stream, stated = whole[len(_ARROW_FILE) :] if is_file else whole, 0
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
    """The size of each compressed buffer, with which it begins.

    pyarrow does not show where the buffers are. The metadata are FlatBuffers, and the numbers are
    those of fields in Arrow's Message.fbs.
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
