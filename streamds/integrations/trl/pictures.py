"""Runs TRL's own collators for pictures in the loader's workers, for the layouts that ``tokenize`` does not take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from streamds.columns import arrays as cols
from streamds.columns.media import COLUMNS, is_decoded, kind_of_part, refuse_left_out, watched
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.stages.media import files
from streamds.stages.media.gathering import value_of
from streamds.stages.media.processor import rgb
from streamds.storage.folder import Folder

_BATCH = "batch"


@dataclass(frozen=True)
class Collate(RowStage):
    """It is given one batch's rows at a time, and leaves the batch in each of them for ``collated``."""

    collate: Callable[[list[dict[str, Any]]], object]
    folders: Mapping[str, Folder]

    verb = "collate"
    runs_user_code = True

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        refuse_left_out(span.without(COLUMNS["image"]), watched({}), (), "The trainer", "It takes only 'images'.")
        rows = span.rows()
        for number, row in enumerate(rows):
            try:
                row["images"] = _pictures(row, files.folder_of(span, number, self.folders))
            except files.FAULTS as error:
                raise StreamdsError(f"The trainer cannot use the media of {span.locate(number)}: {error}.") from error
        return span.only(()).with_columns({_BATCH: cols.object_column([self.collate(rows)] * len(span))})


def collated(rows: list[dict[str, Any]]) -> object:
    return rows[0][_BATCH]


def _pictures(row: dict[str, Any], folder: Folder | None) -> list[object]:
    """Takes them out of the row. TRL goes by a batch's first row, so each must get a list, if only an empty one."""
    stored = [row.pop(name, None) for name in COLUMNS["image"]]
    for part in parts_of(row):
        if (kind := kind_of_part(part)) and (kind != "image" or value_of(part, kind) is not None):
            raise ValueError(f"a message holds {kind!r} media, and TRL takes only pictures that are in 'images'")
    values = [each for value in stored for each in (value if isinstance(value, list) else [value]) if each is not None]
    return [
        each if hasattr(each, "ndim") else rgb(each if is_decoded(each) else files.file_bytes(each, folder))
        for each in values
    ]


def parts_of(row: Mapping[str, Any]) -> list[Any]:
    """The parts of the messages in all of a row's conversations."""
    messages = (each for value in row.values() if isinstance(value, list) for each in value if isinstance(each, dict))
    return [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
