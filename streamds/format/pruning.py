"""Which row groups of a Parquet file a filter can skip, by its footer and by the constants that its folders give."""

import io
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns.expressions import Condition
from streamds.columns.values import MSGPACK
from streamds.format.schema import plain_type


def passing_groups(
    footer: bytes,
    schema: pa.Schema,
    int96: Literal["ns", "us"],
    constants: Mapping[str, str | int | None],
    condition: Condition,
) -> set[int] | None:
    """The row groups that may have a row which meets the condition. None if there is no telling."""
    import pyarrow.dataset

    constants = {name: value for name, value in constants.items() if name not in schema.names}
    for field in schema:
        # Statistics leave NaN out, and pyarrow 21 to 25 the nulls of dictionaries. JSON has those of its text.
        hides = field.name in condition.computed_with and re.search("float|double|dictionary", str(field.type))
        if hides or (field.name in condition.columns and plain_type(field.type) == MSGPACK):
            return None
    known = [
        pc.field(name).is_null() if value is None else pc.field(name) == value for name, value in constants.items()
    ]
    for name, value in constants.items():
        schema = schema.append(pa.field(name, pa.repeat(value, 1).type))
    schema = pa.schema([*schema, *(pa.field(name, pa.bool_()) for name in condition.sets)])
    with suppress(pa.ArrowException, OSError):  # Such as where this file lacks a column.
        parquet = pyarrow.dataset.ParquetFileFormat(coerce_int96_timestamp_unit=int96)
        partition = reduce(operator.and_, known, pc.scalar(True))
        whole = parquet.make_fragment(io.BytesIO(b"PAR1" + footer), partition_expression=partition)
        return {group.id for group in whole.subset(condition.without_sets, schema).row_groups}  # type: ignore[attr-defined]
    return None
