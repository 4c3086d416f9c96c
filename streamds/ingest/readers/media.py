"""Folders of images, audio or video. A file's bytes are kept as they are, so nothing is decoded or loses quality."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from streamds.errors import StreamdsError
from streamds.format.values import ABSENT, decode_values
from streamds.ingest.files import SourceFile, suffix_of, with_archives
from streamds.ingest.reader import Piece, Plan, Report, Rows, Unit, WholeFiles, from_sized, settle
from streamds.ingest.readers import reader_for
from streamds.ingest.readers.layouts import SUFFIXES


class MediaFiles(WholeFiles):
    """``details`` may hold the folder's "label" among the "classes", or say that the last file has "listed" the rest."""

    def inspect(self) -> None:
        if "classes" in self.unit.details:
            self.plan["labels"] = {"label": self.unit.details["classes"]}

    def read(self, piece: Piece, report: Report) -> Iterator[Rows]:
        return from_sized(self._rows(report), self.chunk_size, report)

    def _rows(self, report: Report) -> Iterator[tuple[int, dict[str, Any], int]]:
        details, files, listed = self.unit.details, self.unit.files, None
        if details.get("listed"):
            files, listed = files[:-1], self._listed(files[-1])
        for file, archive in with_archives(files):
            (place,) = report.advance(1)
            data = file.read(self.options.row_limit, archive)
            row: dict[str, Any] = {SUFFIXES[suffix_of(file.name)]: data, "file": file.name}
            if "label" in details:
                row["label"] = details["label"]
            if not data:
                report.reject(place, "it is empty.")
            elif listed is None:
                yield place, row, len(data)
            elif file.name not in listed:
                report.reject(place, f"{self.unit.files[-1].name} has no row for it.")
            else:
                for fields in listed[file.name]:  # Such as one for each of an image's captions.
                    yield place, row | {f"{key}_2" if key in row else key: fields[key] for key in fields}, len(data)

    def _listed(self, listing: SourceFile) -> dict[str, list[dict[str, Any]]]:
        """The rows of a metadata file that describe this unit's files."""
        plan: Plan = {}
        unit = Unit(listing.name, SUFFIXES[suffix_of(listing.name)], (listing,))
        reader = reader_for(unit, replace(self.options, as_text=(*self.options.as_text, "file_name")), plan)
        reader.inspect()
        settle([plan])
        wanted, report = {file.name for file in self.unit.files}, Report(strict=False)
        found: dict[str, list[dict[str, Any]]] = {}
        for rows in (rows for piece in reader.pieces() for rows in reader.read(piece, report)):
            columns = {name: decode_values(column) for name, column in rows.columns.items()}
            if "file_name" not in columns:
                raise StreamdsError(f"{listing.url} needs a column 'file_name' to say which file each row describes.")
            for index, relative in enumerate(columns.pop("file_name")):
                name = posixpath.normpath(posixpath.join(posixpath.dirname(listing.name), str(relative)))
                if name in wanted:
                    fields = {key: cells[index] for key, cells in columns.items() if cells[index] is not ABSENT}
                    found.setdefault(name, []).append(fields)
        if report.bad_rows:
            raise StreamdsError(f"{reader.locate(report.bad_rows[0].place)}: {report.bad_rows[0].reason}")
        return found
