"""Writing and reading whole splits, with the format alone."""

import pyarrow as pa

from streamds.columns.values import ABSENT, decode_values, encode_rows
from streamds.format import IDENTITY, Contents, Destination, ShardWriter
from streamds.sources import Run, open_split
from streamds.storage import Store


def write_shards(url, *parts, origin=None, **options):
    """Each part, a table or a list of rows, starts a shard."""
    with ShardWriter(Store(url), **options) as writer:
        for part in parts:
            writer.write(encode_rows(part) if isinstance(part, list) else part, origin)
            writer.cut()
        return writer.close()


def write(url, *parts, mode="create", split="train", label_names=None, **options):
    contents = Contents(write_shards(url, *parts, **options), label_names or {})
    Destination(Store(url), mode).commit({split: contents})
    return open_split(url, split=split)


def all_runs(reader):
    return [Run(shard, 0, blocks) for shard, blocks in enumerate(reader.shard_blocks.tolist())]


def read_rows(reader, columns=None, runs=None):
    rows = []
    for block in reader.read(runs or all_runs(reader), [*(columns or reader.schema.names), IDENTITY]):
        own = [{} for _ in range(len(block.pop(IDENTITY)))]
        for name, array in block.items():
            assert array.type == reader.schema.field(name).type
            for row, value in zip(own, decode_values(array), strict=True):
                if value is not ABSENT:
                    row[name] = value
        rows += own
    return rows


def read_identities(reader):
    return [number for block in reader.read(all_runs(reader), [IDENTITY]) for number in block[IDENTITY].to_pylist()]


def numbered(start, stop):
    return [{"n": n, "text": f"row {n}"} for n in range(start, stop)]


def exactly(rows):
    """Compares unequal where a type or a sign differs, and equal for NaN. The order of a row's own keys is free."""
    return [repr(sorted(row.items(), key=lambda item: item[0])) for row in rows]


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def every_type():
    """Three rows in each kind of Arrow type that is stored as itself."""
    import datetime as dt
    import uuid
    from decimal import Decimal

    def column(value, kind=None):
        return pa.array([value, None, value], kind)

    return pa.table(
        {
            "null": pa.nulls(3),
            "bool": column(True),
            "int8": column(-128, pa.int8()),
            "uint64": column(2**64 - 1, pa.uint64()),
            "float32": column(0.1, pa.float32()),
            "string": pa.array(["héllo", None, ""]),
            "binary": column(b"\xff\0"),
            "fixed_binary": column(b"abc", pa.binary(3)),
            "uuid": column(uuid.UUID(int=5).bytes, pa.uuid()),
            "date": column(dt.date(2020, 2, 29)),
            "time": column(dt.time(1, 2, 3), pa.time32("s")),
            "timestamp": column(dt.datetime(2020, 1, 1), pa.timestamp("ms", "Europe/Paris")),
            "duration": column(dt.timedelta(days=-1)),
            "decimal": column(Decimal("1.50"), pa.decimal256(40, 2)),
            "list": column([[1, None], [], None]),
            "nulls": column([None, None]),
            "fixed_list": column([1.5, 2.5], pa.list_(pa.float64(), 2)),
            "struct": column({"a": "x", "b": {"c": [1]}}),
            "map": column([("k", [1]), ("l", None)], pa.map_(pa.string(), pa.list_(pa.int64()))),
        }
    )
