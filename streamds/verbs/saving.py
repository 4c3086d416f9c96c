"""Verbs that run a stream and keep what comes out."""

import os
from typing import IO, TYPE_CHECKING, Any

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
        from streamds.inspection.tables import saved_rows

        stream: Any = self
        return saved_rows(stream._recipe)
