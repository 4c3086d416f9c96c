"""Arrow's IPC messages, as far as a shard needs them.

A shard's table repeats what the header of each block says. So a reader fetches no headers: it makes new ones for just
the columns that it wants, and Arrow decodes and validates many blocks in one call, without the GIL.
"""

import struct
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from streamds.format.documents import require
from streamds.format.schema import children

_READING = pa.ipc.IpcReadOptions(use_threads=False)


def nodes_of(kind: pa.DataType) -> list[pa.DataType]:
    """A type and all within it, in the order in which Arrow stores them."""
    if isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    return [kind, *(node for child in children(kind) for node in nodes_of(child))]


def count_buffers(kind: pa.DataType) -> int:
    return sum(node.num_buffers for node in nodes_of(kind) if not pa.types.is_null(node))


def padded(lengths: np.ndarray) -> np.ndarray:
    return (lengths + 7) & ~7


def decoded_sizes(data: bytes | memoryview, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """What each buffer says that it will decompress to. Starts are multiples of 8."""
    words = np.frombuffer(data, "<i8", len(data) // 8)
    stated = words[np.where(lengths > 0, starts // 8, 0)]
    return np.where(lengths > 0, np.where(stated == -1, lengths - 8, stated), 0)


def write_file(schema: pa.Schema, blocks: Iterator[pa.RecordBatch], level: int) -> memoryview:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(
        metadata_version=pa.ipc.MetadataVersion.V5,
        use_legacy_format=False,
        compression=pa.Codec("zstd", level),
        use_threads=False,
    )
    with pa.ipc.new_file(sink, schema, options=options) as writer:
        for block in blocks:
            writer.write_batch(block)
    return memoryview(sink.getvalue()).cast("B")


def messages(file: memoryview) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each record batch of a file from ``write_file``: where its body starts, its nodes and its buffers.

    A node is a length and a count of nulls. A buffer is an offset in the body and a length.
    """

    def number(at: int, code: str = "<i") -> int:
        return struct.unpack_from(code, file, at)[0]

    def field(table: int, index: int) -> int:
        """Where a flatbuffer table holds a field, or 0 if it is left out."""
        slots = table - number(table)
        offset = number(slots + 4 + 2 * index, "<H") if 4 + 2 * index < number(slots, "<H") else 0
        return offset and table + offset

    def follow(at: int) -> int:
        return at + number(at)

    def pairs(at: int) -> np.ndarray:
        return np.frombuffer(file, "<i8", 2 * number(at), at + 4).reshape(-1, 2)

    position = 16 + number(12)  # Past the magic and the schema.
    while header_size := number(position + 4):
        message, body = follow(position + 8), position + 8 + header_size
        batch, body_size = follow(field(message, 2)), field(message, 3)
        yield body, pairs(follow(field(batch, 1))), pairs(follow(field(batch, 2)))
        position = body + (body_size and number(body_size, "<q"))


def with_trailer(file: memoryview, trailer: bytes) -> tuple[bytes, int]:
    """The file with ``trailer`` at the end of its footer, where Arrow ignores it; and the place of the trailer."""
    footer_size, magic = struct.unpack("<i6s", file[-10:])
    return b"".join((file[:-10], trailer, struct.pack("<i6s", footer_size + len(trailer), magic))), len(file) - 10


def read_blocks(
    schema: pa.Buffer,
    rows: np.ndarray,
    nodes: np.ndarray,
    lengths: np.ndarray,
    bodies: Sequence[Sequence[memoryview]],
    size: int,
) -> list[pa.RecordBatch]:
    """Valid batches from the pieces of each one's body, or an exception. Allocates no more than ``size`` for them."""
    ends = padded(lengths).cumsum(axis=1)
    offsets = ends - padded(lengths)
    body_sizes = ends[:, -1:].sum(axis=1)
    headers = _headers(rows, nodes, np.stack([offsets, lengths], axis=2), body_sizes)
    pieces: list[object] = [schema]
    for header, body in zip(headers, bodies, strict=True):
        pieces += (header, *body)
    stream = b"".join(pieces)  # type: ignore[arg-type]

    body_starts = len(schema) + (body_sizes + headers[0].nbytes).cumsum() - body_sizes
    stated = decoded_sizes(stream, offsets + body_starts[:, None], lengths)
    require(((stated >= 0) & (stated <= size)).all() and stated.sum() <= size, "a buffer is larger than its table says")
    table = pa.ipc.open_stream(stream, options=_READING).read_all()
    table.validate(full=True)
    batches = table.to_batches()
    require([batch.num_rows for batch in batches] == rows.tolist(), "a block has the wrong count of rows")
    return batches


def _headers(rows: np.ndarray, nodes: np.ndarray, buffers: np.ndarray, body_sizes: np.ndarray) -> np.ndarray:
    """A row of words for each block: the flatbuffer of Arrow's Message.fbs, laid out the same way every time."""
    node_count, buffer_count = nodes.shape[1], buffers.shape[1]
    template = b"".join(
        (
            struct.pack("<iiI", -1, 104 + 16 * (node_count + buffer_count), 16),
            struct.pack("<6H iIqhBx", 12, 20, 16, 18, 4, 8, 12, 28, 0, 4, 3),  # Message: version 5, a record batch.
            struct.pack("<6H iIqII", 12, 24, 8, 4, 16, 20, 12, 40, 0, 36 + 16 * node_count, 12),  # RecordBatch.
            struct.pack("<3H2x iB3x", 6, 8, 4, 8, 1),  # BodyCompression: zstd.
            struct.pack(f"<4xI{16 * node_count}x 4xI{16 * buffer_count}x", node_count, buffer_count),
        )
    )
    headers = np.tile(np.frombuffer(template, "<i8"), (len(rows), 1))
    headers[:, 4], headers[:, 8] = body_sizes, rows
    headers[:, 13 : 13 + 2 * node_count] = nodes.reshape(len(rows), -1)
    headers[:, 14 + 2 * node_count :] = buffers.reshape(len(rows), -1)
    return headers
