"""Verbs that run a stream and keep what comes out."""

import os
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa

from streamds.columns import values
from streamds.columns.arrays import ABSENT
from streamds.columns.span import HIDDEN, Span
from streamds.errors import StreamdsError
from streamds.plan.planner import Plan
from streamds.verbs.base import Verbs

if TYPE_CHECKING:
    from streamds.dataset import Dataset
    from streamds.ingest.objects import Source


class SavingVerbs(Verbs):
    def save(self, dest: str | os.PathLike[str], **options: Any) -> "Dataset":
        """Write this stream's rows as a new dataset, and return that. ``options`` are those of ``convert``.

        Random choices, such as which template a row gets, are made once and kept.

        >>> import streamds as sds, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     list(sds.from_rows([{"n": 1}, {"n": 2}]).filter(lambda row: row["n"] > 1).save(folder))
        [{'n': 2}]
        """
        from streamds.writing import convert

        return convert(self._saved_rows(), dest, **options)

    def export(
        self,
        dest: str | os.PathLike[str] | IO[bytes],
        *,
        format: str | None = None,
        raw: bool = False,
        overwrite: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> int:
        """Write this stream's rows to one file, and return how many there were.

        ``format`` is "parquet", "jsonl", "csv" or "tsv"; by default the name says, and ``.gz`` or ``.zst`` compresses.
        In CSV, text that a spreadsheet would run as a formula gets a leading ``'``, unless ``raw``.

        >>> import streamds as sds, io
        >>> file = io.BytesIO()
        >>> sds.from_rows([{"text": "=1+1", "n": -2}]).export(file, format="csv"), file.getvalue()
        (1, b"text,n\\n'=1+1,-2\\n")
        """
        from streamds.ingest.exporting import export

        return export(self._saved_rows(), dest, format, raw, overwrite, storage_options)

    def _saved_rows(self) -> "Source":
        from streamds.ingest.objects import Source

        stream: Any = self
        if stream._batching is not None:
            raise StreamdsError("Rows are saved, not batches. Save the stream as it is before batch.")
        if Plan(stream._node, 1, None).endless:
            raise StreamdsError("This stream never ends, so it cannot be saved. Use take(n), or repeat(times).")
        size = len(stream) if hasattr(type(stream), "schema") else None
        names = [name for name in self._traits.columns if not name.startswith(HIDDEN)]
        schema = pa.schema([(name, pa.null()) for name in names])  # For want of rows to tell the types.
        return Source(stored_batches(stream._spans()), True, size, schema, self._traits.label_names)


def stored_batches(spans: Iterator[Span], hidden: tuple[str, ...] = ()) -> Iterator[pa.RecordBatch]:
    for span in spans:
        columns = {name: span.columns[name] for name in (*span.visible, *hidden)}
        for name, column in columns.items():
            if not isinstance(column, pa.Array):
                try:
                    columns[name] = values.encode_values([values.ABSENT if v is ABSENT else v for v in column])
                except values.UnstorableValue as error:
                    where = span.locate(error.index)
                    raise StreamdsError(f"{name!r} of {where} cannot be saved: {error.reason}.") from None
        yield values.record_batch(columns, len(span))
