"""The first stage of ``tokenize(processor)``: it takes each row's media out of its columns and its messages."""

import base64
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streamds.columns import arrays as cols
from streamds.columns.arrays import ABSENT, Column
from streamds.columns.media import COLUMNS, MEDIA, Media, MediaPart, is_decoded, is_media_file, kind_of_part
from streamds.columns.paths import read_field
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.trace import Description
from streamds.recipe.traits import Traits
from streamds.stages.decode import CHOSEN_RATE, RATE
from streamds.stages.media import files
from streamds.stages.media.late import MakeArrays
from streamds.stages.media.processor import Medium, Processor
from streamds.storage.folder import Folder
from streamds.text.chat.messages import as_chat, role_of

_TAGS = {"<image>": "image", "<audio>": "audio"}  # How LLaVA's data, and much after it, marks media in a text.
_Found = list[tuple[str, object, int]]  # The kind of each medium, its value, and the number of its message.


class GatherMedia(RowStage):
    """Leaves the media in the hidden column ``MEDIA``, still compressed, and in the messages only their places."""

    verb = "gather_media"
    runs_user_code = True  # The processor is the user's, and slow, so spans begin small.

    def __init__(
        self, before: Traits, processor: Processor, messages: str | None, named: Mapping[str, tuple[str, ...]]
    ) -> None:
        """``named`` has, by kind, the columns that the user gave in place of the usual ones."""
        before.require((name for names in named.values() for name in names), "tokenize")
        self.processor, self.messages, self.named, self._folders = processor, messages, named, before.folders
        self.columns = {**COLUMNS, **named}
        self._taken = [name for names in self.columns.values() for name in names]
        rates = [name + RATE for name in self.columns["audio"]]
        self._values = [*self._taken, *rates, "sampling_rate"]
        self.reads = None  # A picture under any other name must not be overlooked.

    def arguments(self) -> dict[str, object]:
        return {"processor": self.processor.fingerprint, **{kind: list(names) for kind, names in self.named.items()}}

    def describe(self) -> Description:
        return Description([self.processor.name, *(repr(name) for names in self.named.values() for name in names)], {})

    def traits(self, before: Traits) -> Traits:
        return replace(before.without(self._taken), late=MakeArrays(self.processor))

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        rows = span.only(self._values).rows()
        chats = cols.to_values(read_field(span, self.messages, "tokenize")) if self.messages else [None] * len(span)
        chosen_rates = cols.with_nulls(span.columns[CHOSEN_RATE]) if CHOSEN_RATE in span.columns else [None] * len(span)
        media = []
        for row, values in enumerate(rows):
            folder, origin = files.folder_of(span, row, self._folders), span.locate(row)
            try:
                stored = {kind: list(self._stored(kind, values, chosen_rates[row])) for kind in self.columns}
                found = [(self._taken_kind(kind), value, 0) for kind in stored for value in stored[kind]]
                if isinstance(chat := as_chat(chats[row]), list | tuple):
                    chats[row], found = self._placed(chat, stored)
                media.append(Media(self._medium(*each, folder, origin) for each in found))
            except files.FAULTS as error:
                raise StreamdsError(f"tokenize cannot use the media of {origin}: {error}.") from error
        self._refuse_overlooked(span.take(np.flatnonzero([not own for own in media])))
        made: dict[str, Column] = {MEDIA: cols.object_column(media)}
        if self.messages and any(media):
            made[self.messages] = cols.object_column(chats)
        return span.without(self._taken).with_columns(made)

    def _refuse_overlooked(self, span: Span) -> None:
        """Raise if one of these rows, in which no media were found, has a file of some in another column."""
        for name in span.visible:
            for row, value in enumerate(cols.to_values(span.columns[name])):
                if is_media_file(value, name):
                    raise StreamdsError(
                        f"{name!r} of {span.locate(row)} holds a picture or a sound, which the model would not get. "
                        f"Pass images={name!r} or audio={name!r} to tokenize, or call drop({name!r}) first."
                    )

    def _taken_kind(self, kind: str) -> str:
        if kind not in self.processor.placeholders:
            raise ValueError("video is not supported" if kind == "video" else f"{self.processor.name} takes no {kind}")
        return kind

    def _stored(self, kind: str, row: Mapping[str, Any], chosen_rate: int | None) -> Iterator[object]:
        """The media of one kind in a row's columns. A sound's samples come in a record with their rate."""
        for name in self.columns[kind]:
            value: Any = row.get(name)
            is_several = isinstance(value, list | tuple) and not (value and isinstance(value[0], float))
            rates = row.get(name + RATE) or chosen_rate or row.get("sampling_rate")
            for number, each in enumerate(value if is_several else [value]):
                if kind == "audio" and (is_decoded(each) or isinstance(each, list)):
                    yield {"array": each, "sampling_rate": rates[number] if isinstance(rates, list) else rates}
                elif each is not None and each is not ABSENT and not (isinstance(each, str) and not each):
                    yield each

    def _medium(self, kind: str, value: Any, message: int, folder: Folder | None, origin: str) -> Medium:
        if kind == "audio" and is_decoded(value):
            value = {"array": value}
        if isinstance(value, Mapping) and value.get("array") is not None:
            samples, rate = np.asarray(value["array"], np.float32), self.processor.sampling_rate
            if samples.ndim == 2:  # Libraries differ in which axis has the channels.
                samples = samples.mean(axis=int(np.argmin(samples.shape)))
            value = files.resampled(samples, value.get("sampling_rate") or rate, rate)
        elif not is_decoded(value):
            value = files.file_bytes(value, folder)
        return Medium(kind, value, *self.processor.measure(kind, value), message, origin)

    def _placed(self, chat: Any, stored: Mapping[str, list[object]]) -> tuple[list[object], _Found]:
        """The conversation without its media, and those in order. A place with no value takes the next ``stored``."""
        tags = {tag: kind for tag, kind in _TAGS.items() if stored[kind]}
        tags |= {token: kind for kind, token in self.processor.placeholders.items()}
        messages, places = list(chat), _Found()
        for number, message in enumerate(chat):
            if isinstance(message, dict):
                key = "content" if message.get("content") is not None or "value" not in message else "value"
                # Ollama lists a message's pictures beside its text.
                beside = [{"type": "image", "image": each} for each in message.get("images") or ()]
                parts, own = self._parts([*beside, *_listed(message.get(key))], tags)
                places += [(kind, value, number) for kind, value in own]
                if any(isinstance(part, MediaPart) for part in parts):
                    messages[number] = {**message, key: parts, "images": None}
        if not places and any(stored.values()) and (opened := _opened_with(chat, stored)):
            return self._placed(opened, stored)
        for kind, values in stored.items():
            empty = [at for at, place in enumerate(places) if place[0] == kind and place[1] is None]
            if len(empty) != len(values):
                raise ValueError(mismatch(kind, len(empty), len(values)))
            for at, value in zip(empty, values, strict=True):
                places[at] = kind, value, places[at][2]
        return messages, places

    def _parts(self, content: list[Any], tags: Mapping[str, str]) -> tuple[list[object], list[tuple[str, object]]]:
        """A message's parts with a ``MediaPart`` for each medium, and the kind and any value of each."""
        parts: list[object] = []
        places: list[tuple[str, object]] = []
        foreign = [tag for tag in tags if tag not in self.processor.placeholders.values()]
        for part in content:
            text = part.get("text") if isinstance(part, dict) else part
            if kind := kind_of_part(part):
                parts.append(MediaPart(type=kind))
                places.append((self._taken_kind(kind), value_of(part, kind)))
                continue
            pieces = re.split(f"({'|'.join(map(re.escape, tags))})", text) if isinstance(text, str) else []
            places += [(tags[tag], None) for tag in pieces[1::2]]
            if set(foreign).isdisjoint(pieces):  # The processor's own placeholder stays where it is written.
                parts.append(part)
            else:
                parts += [MediaPart(type=tags[each]) if each in foreign else each for each in pieces if each]
        return parts, places


def mismatch(kind: str, placeholders: int, media: int) -> str:
    noun = "picture" if kind == "image" else "sound"
    return f"it has {placeholders} placeholder(s) for {media} {noun}(s). Give it one for each, or filter such rows out"


def _listed(content: object) -> list[Any]:
    return list(content) if isinstance(content, list | tuple) else [] if content is None else [content]


def _opened_with(chat: Any, stored: Mapping[str, list[object]]) -> list[object] | None:
    """A chat of plain texts with the places of its media at the start of its first question, as TRL puts them."""
    first = next((number for number, message in enumerate(chat) if role_of(message) == "user"), None)
    key = "content" if first is not None and "content" in chat[first] else "value"
    if first is None or not isinstance(chat[first].get(key), str):
        return None
    parts = [*({"type": kind} for kind, values in stored.items() for _ in values), chat[first][key]]
    return [*chat[:first], {**chat[first], key: parts}, *chat[first + 1 :]]


def value_of(part: Mapping[str, Any], kind: str) -> object:
    """What a part holds, in the layout of transformers, OpenAI or Anthropic. None if it only marks a place."""
    for key in (kind, f"{kind}_url", f"input_{kind}", "source", "url", "bytes", "path", "base64", "data"):
        if (value := part.get(key)) is None:
            continue
        if key in ("base64", "data") and isinstance(value, str) and not value.startswith("data:"):
            return base64.b64decode(value)
        return value_of(value, kind) if isinstance(value, Mapping) and value.get("array") is None else value
    return None
