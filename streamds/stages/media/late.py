"""The stages that deal with a row's media after ``tokenize``. Arrays are large, so they are made last of all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from streamds.columns import arrays as cols
from streamds.columns.arrays import ABSENT
from streamds.columns.media import MEDIA, Media
from streamds.columns.span import HIDDEN, Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.style import INPUT_IDS
from streamds.recipe.traits import Traits
from streamds.stages.ids import read_ids
from streamds.stages.media.processor import Processor, decode, picture

_JOINED = HIDDEN + "joined media"
_PACK_WINDOW_ROWS = 256  # Fewer than for text, since each row holds files. It is part of the order.
_CUT = "Only tokenize(processor) may write or cut these, so raise any length that cuts the row afterwards."


def media_of(span: Span) -> list[Media]:
    """Rows of a task without a processor have none."""
    return [each if isinstance(each, Media) else Media() for each in span.columns.get(MEDIA, [None] * len(span))]


def ids_by_row(span: Span, user: str) -> list[np.ndarray]:
    ids = read_ids(span, INPUT_IDS, user)
    return np.split(ids.values, ids.offsets[1:-1])


@dataclass(frozen=True)
class MakeArrays(RowStage):
    """For a stream that gives rows. Each gets the arrays that the processor makes for a batch of that row alone."""

    processor: Processor
    verb = "processor"

    def arguments(self) -> dict[str, object]:
        return {"fingerprint": self.processor.fingerprint}

    @property
    def outputs(self) -> set[str]:
        return {*self.processor.arrays, *self.processor.per_token}

    def needs(self, wanted: Wanted) -> Wanted:
        return wanted if wanted is None or wanted.isdisjoint(self.outputs) else wanted | {INPUT_IDS}

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        if INPUT_IDS not in span.columns or (wanted is not None and wanted.isdisjoint(self.outputs)):
            return span
        rows = []
        for row, (media, ids) in enumerate(zip(media_of(span), ids_by_row(span, self.verb), strict=True)):
            self.processor.require_whole(media, ids, span.locate(row), _CUT)
            rows.append({**self.processor.make([media]), **self.processor.by_token(ids)})
        names = dict.fromkeys(name for row in rows for name in row)
        return span.with_columns({name: cols.object_column([row.get(name, ABSENT) for row in rows]) for name in names})


class _Joined(NamedTuple):
    """A batch's arrays. All of its rows hold the same one."""

    rows: int
    arrays: dict[str, object]

    @property
    def nbytes(self) -> int:
        return sum(getattr(array, "nbytes", 0) for array in self.arrays.values()) // self.rows


@dataclass(frozen=True)
class JoinArrays(RowStage):
    """For a stream that gives batches. It is given one batch's rows at a time, and ``batch`` then takes ``inputs``."""

    processor: Processor
    verb = "processor"

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        if wanted is not None and _JOINED not in wanted:
            return span
        joined = _Joined(len(span), self.processor.make(media_of(span)))
        return span.with_columns({_JOINED: cols.object_column([joined] * len(span))})

    @property
    def outputs(self) -> set[str]:
        return {_JOINED}

    def inputs(self, span: Span, bounds: np.ndarray, padded_ids: Sequence[object]) -> Iterator[dict[str, object]]:
        """What each batch gets beside its ``input_ids``."""
        for (start, stop), ids in zip(pairwise(bounds.tolist()), map(np.asarray, padded_ids), strict=True):
            rows = span.slice(start, stop)
            media, held = media_of(rows), rows.columns.get(_JOINED, [None])
            joined = held[0] if held[0] is held[-1] else None
            for row, own in enumerate(media):
                self.processor.require_whole(own, ids[row], rows.locate(row), _CUT)
            # The arrays are of other rows if padding has since found a bad one, or if ranks have divided the batches.
            if not isinstance(joined, _Joined) or joined.rows != len(rows):
                joined = _Joined(len(rows), self.processor.make(media))
            yield {**joined.arrays, **self.processor.by_token(ids)}


@dataclass(frozen=True)
class CheckMedia(RowStage):
    """Finds bad rows before they are packed, since afterwards one would cost its whole pack."""

    processor: Processor
    length: int | None = None  # Set if longer rows are to be cut.
    splits: bool = False
    verb = "check_media"
    reads = (INPUT_IDS,)
    makes = ()

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        advice = f"Raise the length of packs from {self.length}, or filter such rows out."
        for row, (media, ids) in enumerate(zip(media_of(span), ids_by_row(span, "pack"), strict=True)):
            if media and self.splits and len(ids) > (self.length or 0):
                raise StreamdsError(f"pack would split {span.locate(row)}, and part its text from its media. {advice}")
            self.processor.require_whole(media, ids[: self.length], span.locate(row), advice if self.length else _CUT)
            for medium in media:
                decode(medium, _read_through)
        return span


def _read_through(kind: str, value: object) -> None:
    """A JPEG is the one kind of file that ``tokenize`` has not read to its end. At its smallest size, that is quick."""
    if kind == "image" and isinstance(value, bytes) and (image := picture(value)).draft("L", (1, 1)):
        image.load()


def before_packing(traits: Traits, length: int | None, splits: bool) -> list[RowStage]:
    """The stages that must come before any packing. ``length`` and ``splits`` are those of ``CheckMedia``."""
    if not isinstance(traits.late, MakeArrays):
        return []
    processor = traits.late.processor
    if told := [name for name, values in processor.per_token.items() if values]:
        raise StreamdsError(
            f"The model of {processor.name} works out positions or attention from {told[0]!r}, so it cannot keep the "
            "examples of a pack apart. To save on padding, use batch(..., bucket=True) or batch(max_tokens=...)."
        )
    return [CheckMedia(processor, length, splits)]


def packing_media(traits: Traits, given: SimpleNamespace) -> tuple[list[RowStage], SimpleNamespace]:
    """The stages before ``pack``, and its arguments with the defaults for rows that have media."""
    cuts = given.too_long in ("truncate", "split")
    if not (stages := before_packing(traits, given.length if cuts else None, given.too_long == "split")):
        return [], given
    if given.whole is False:
        raise StreamdsError("whole=False would cut through pictures and sounds. Leave it out.")
    window = _PACK_WINDOW_ROWS if given.window is None and given.window_packs is None else given.window
    return stages, SimpleNamespace(**{**vars(given), "whole": True, "window": window})
