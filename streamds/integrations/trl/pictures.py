"""Pictures for TRL's own processing, in the layouts that ``tokenize`` does not take. The workers decode them."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from streamds.columns.arrays import ABSENT, object_column
from streamds.columns.media import COLUMNS, is_decoded, kind_of_part, refuse_left_out, watched
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.integrations.trl.stages import TRAINER, Require
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.stages.media import files
from streamds.stages.media.gathering import value_of
from streamds.stages.media.processor import rgb
from streamds.storage.folder import Folder
from streamds.text.chat.messages import is_trained, role_of

_BATCH = "batch"


@dataclass(frozen=True)
class Collate(RowStage):
    """It is given one batch's rows at a time, and leaves the batch in each of them for ``collated``."""

    collate: Callable[[list[dict[str, Any]]], object]
    folders: Mapping[str, Folder]

    verb = "collate"
    runs_user_code = True

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        refuse_left_out(span.without(COLUMNS["image"]), watched({}), (), TRAINER, "It takes only 'images'.")
        rows = _decoded_rows(span, self.folders, takes_parts=False)
        for number, row in enumerate(rows):
            chats = (value for name, value in row.items() if name != "prompt" and isinstance(value, list))
            if any(role_of(each) == "assistant" and not is_trained(each) for chat in chats for each in chat):
                raise StreamdsError(
                    f"{span.locate(number)} has an answer of weight 0, which TRL's collator for pictures would train "
                    "on. Move that answer into 'prompt', or filter such rows out."
                )
            # TRL goes by a batch's first row, so each must get a list, if only an empty one.
            stored = [row.pop(name, None) for name in COLUMNS["image"]]
            lists = (value if isinstance(value, list) else [value] for value in stored)
            row["images"] = [each for values in lists for each in values if each is not None]
        return span.only(()).with_columns({_BATCH: object_column([self.collate(rows)] * len(span))})


def collated(rows: list[dict[str, Any]]) -> object:
    return rows[0][_BATCH]


@dataclass(frozen=True)
class RequireDecoded(Require):
    """Also decodes the row's pictures, for a trainer that calls the processor itself and would have it fetch URLs."""

    folders: Mapping[str, Folder]
    is_light: bool = True

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        own = super().apply(span, wanted, counters).only([self.name, *COLUMNS["image"]])
        rows = _decoded_rows(own, self.folders, takes_parts=True)
        return span.with_columns({name: object_column([row.get(name, ABSENT) for row in rows]) for name in own.visible})


def _decoded_rows(span: Span, folders: Mapping[str, Folder], takes_parts: bool) -> list[dict[str, Any]]:
    """With the pictures in their columns decoded and, if the trainer ``takes_parts``, those in their messages."""
    rows = copy.deepcopy(span.rows()) if takes_parts else span.rows()
    for number, row in enumerate(rows):
        folder = files.folder_of(span, number, folders)
        try:
            row |= {name: _decoded(row[name], folder) for name in COLUMNS["image"] if name in row}
            for part in parts_of(row):
                if (kind := kind_of_part(part)) not in (None, "image"):
                    raise ValueError(f"a message holds {kind!r} media, and TRL takes only pictures")
                if kind and (value := value_of(part, kind)) is not None:
                    if not takes_parts:
                        raise ValueError("a message holds a picture, and TRL takes only those that are in 'images'")
                    part.clear()
                    part.update(type=kind, image=_decoded(value, folder))
        except files.FAULTS as error:
            raise StreamdsError(f"{TRAINER} cannot use the media of {span.locate(number)}: {error}.") from error
    return rows


def _decoded(value: Any, folder: Folder | None) -> object:
    if isinstance(value, list):
        return [_decoded(each, folder) for each in value]
    return value if value is None or is_decoded(value) else rgb(files.file_bytes(value, folder))


def parts_of(row: Mapping[str, Any]) -> list[Any]:
    """The parts of the messages in all of a row's conversations."""
    messages = (each for value in row.values() if isinstance(value, list) for each in value if isinstance(each, dict))
    return [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
