"""Pictures for TRL's own processing, in the layouts that ``tokenize`` does not take. The workers decode them."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from streamds.columns import arrays as cols
from streamds.columns.arrays import ABSENT
from streamds.columns.media import COLUMNS, is_decoded, kind_of_part, refuse_left_out, watched
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.integrations.trl.stages import Require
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
        refuse_left_out(span.without(COLUMNS["image"]), watched({}), (), "The trainer", "It takes only 'images'.")
        rows = span.rows()
        for number, row in enumerate(rows):
            chats = (value for name, value in row.items() if name != "prompt" and isinstance(value, list))
            if any(role_of(each) == "assistant" and not is_trained(each) for chat in chats for each in chat):
                raise StreamdsError(
                    f"{span.locate(number)} has an answer of weight 0, which TRL's collator for pictures would train "
                    "on. Move that answer into 'prompt', or filter such rows out."
                )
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
    lists = (value if isinstance(value, list) else [value] for value in stored)
    return [_decoded(each, folder) for values in lists for each in values if each is not None]


def _decoded(value: Any, folder: Folder | None) -> object:
    if isinstance(value, list):
        return [_decoded(each, folder) for each in value]
    if value is None or value is ABSENT or is_decoded(value):
        return value
    return rgb(files.file_bytes(value, folder))


@dataclass(frozen=True)
class RequireDecoded(Require):
    """Also decodes the row's pictures, for a trainer that calls the processor itself and would have it fetch URLs."""

    folders: Mapping[str, Folder]
    is_light: bool = True

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        super().apply(span, wanted, counters)
        names = [name for name in (self.name, *COLUMNS["image"]) if name in span.columns]
        columns = {name: cols.to_values(span.columns[name]) for name in names}
        changed = names[1:]
        for row in range(len(span)):
            folder = files.folder_of(span, row, self.folders)
            try:
                for name in names[1:]:
                    columns[name][row] = _decoded(columns[name][row], folder)
                if any(map(kind_of_part, parts_of({self.name: columns[self.name][row]}))):
                    columns[self.name][row], changed = _with_decoded_parts(columns[self.name][row], folder), names
            except files.FAULTS as error:
                raise StreamdsError(f"The trainer cannot use the media of {span.locate(row)}: {error}.") from error
        return span.with_columns({name: cols.object_column(columns[name]) for name in changed})


def _with_decoded_parts(chat: list[Any], folder: Folder | None) -> list[Any]:
    chat = copy.deepcopy(chat)
    for part in parts_of({"": chat}):
        if (kind := kind_of_part(part)) not in (None, "image"):
            raise ValueError(f"a message holds {kind!r} media, and TRL takes only pictures")
        if kind and (value := value_of(part, kind)) is not None:
            part.clear()
            part.update(type=kind, image=_decoded(value, folder))
    return chat


def parts_of(row: Mapping[str, Any]) -> list[Any]:
    """The parts of the messages in all of a row's conversations."""
    messages = (each for value in row.values() if isinstance(value, list) for each in value if isinstance(each, dict))
    return [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
