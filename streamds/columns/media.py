"""Telling pictures, sounds and video from other values, so that no stage leaves them out in silence."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from streamds.columns import arrays as cols
from streamds.errors import StreamdsError

if TYPE_CHECKING:
    from streamds.columns.span import Span

# Among the wanted columns, this stands for every column that holds decoded media or a function's arrays.
ANY_MEDIA = "\0any media"
MEDIA = "\0media"  # The hidden column that holds each row's ``Media``, until a processor makes their arrays.

COLUMNS = {"image": ("images", "image"), "audio": ("audio", "audios"), "video": ("videos", "video")}  # By kind.
_SUFFIXES = ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "wav", "flac", "mp3", "ogg", "mp4", "webm")
_MODEL_INPUTS = ("pixel_values", "pixel_values_videos", "input_features", "input_values")
# A tar's columns are named by its files' suffixes.
_NAMES = frozenset([*(name for names in COLUMNS.values() for name in names), *_SUFFIXES, *_MODEL_INPUTS])
_FILE = re.compile(rf"^data:(image|audio|video)/|\.({'|'.join(_SUFFIXES)})(\?|$)", re.IGNORECASE)
_COLUMN_OF_FILES = re.compile("image|img|photo|picture|audio|sound|path|file", re.IGNORECASE)
_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|II\*\0|MM\0\*|fLaC|OggS|ID3")
_PART = re.compile("(?:(?:in|out)put_)?(image|audio|video)(?:_url)?")


class Media(tuple):
    """A row's pictures and sounds. Each has a ``value``, which is the bytes of a file or what they were decoded to."""

    @property
    def nbytes(self) -> int:
        return sum(len(each.value) for each in self if isinstance(each.value, bytes))


class MediaPart(dict[str, object]):
    """A message's part whose picture or sound has gone into the row's ``Media``."""


def kind_of_part(part: object) -> str | None:
    """Whether a part of a message is an "image", "audio" or "video"."""
    if not isinstance(part, dict):
        return None
    names = [part["type"]] if part.get("type") else [key for key in part if part[key] is not None]
    return next((found[1] for name in names if (found := _PART.fullmatch(str(name)))), None)


def is_decoded(value: object) -> bool:
    """Whether it is a PIL image, or an array that is more than a list of whole numbers, or a list of such."""
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, str | int | dict):  # The usual cases are told quickly.
        return False
    axes = getattr(value, "ndim", 0)
    return hasattr(value, "getpixel") or axes > 1 or (axes == 1 and "float" in str(getattr(value, "dtype", "")))


def is_wanted(name: str, values: Iterable[object], wanted: Collection[str] | None) -> bool:
    """Whether a column with these values is asked for, by its name or by ``ANY_MEDIA``."""
    return wanted is None or name in wanted or (ANY_MEDIA in wanted and any(map(is_decoded, values)))


def _is_stored(value: object) -> bool:
    """Whether a value in a column that is meant for media holds some. An id or an empty list does not."""
    if isinstance(value, list):
        return any(isinstance(each, float) or _is_stored(each) for each in value)
    if isinstance(value, Mapping):
        return any(map(_is_stored, value.values()))
    return bool(_FILE.search(value)) if isinstance(value, str) else isinstance(value, bytes) or is_decoded(value)


def is_media_file(value: object, column: str) -> bool:
    """Whether a value is plainly a picture's or a sound's file: by its first bytes, or by its name and the column's."""
    if isinstance(value, list):
        return bool(value) and is_media_file(value[0], column)
    if isinstance(value, Mapping):
        return is_media_file(value.get("bytes") or value.get("path"), column)
    if isinstance(value, str):
        return bool(_COLUMN_OF_FILES.search(column) and _FILE.search(value))
    return isinstance(value, bytes) and bool(_SIGNATURE.match(value))


def watched(features: Mapping[str, str]) -> frozenset[str]:
    """What a stage must want in order to see any media. ``features`` are those of the rows' traits."""
    described = (name for name, feature in features.items() if re.search('"(Image|Audio|Video)"', feature))
    return _NAMES.union(described, [ANY_MEDIA])


def refuse_left_out(span: "Span", names: Collection[str], kept: Collection[str], verb: str, advice: str) -> None:
    """Raise for a row that has media, unless some are among the columns that are ``kept``.

    ``names`` are from ``watched``. A picture may stay behind where the array that was made of it goes on.
    """

    def rows_with_media(name: str) -> np.ndarray:
        column = span.columns[name]
        if name not in names and not isinstance(column, np.ndarray):
            return np.zeros(len(span), bool)
        return np.array(list(map(_is_stored if name in names else is_decoded, cols.to_values(column))), bool)

    for name in span.visible:
        if name not in kept and (lost := rows_with_media(name)).any():
            for other in filter(span.columns.__contains__, kept):
                lost &= ~rows_with_media(other)
            if lost.any():
                raise StreamdsError(
                    f"{verb} would leave out {name!r} of {span.locate(int(lost.argmax()))}, so the model would train "
                    f"without its pictures, sounds or arrays. {advice.format(name=name)} If the model does not need "
                    f"it, call drop({name!r}) first."
                )
