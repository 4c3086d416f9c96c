"""Rows as the documents that ``pack`` lays out: without stored padding, with their labels, and begun and ended."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from streamds.columns.ragged import Ragged, inserted, offsets_of
from streamds.columns.span import ROW, SOURCE, Span
from streamds.recipe.style import ATTENTION_MASK, INPUT_IDS, LABELS
from streamds.recipe.traits import IGNORED_LABEL
from streamds.stages.ids import is_present, list_lengths, read_aligned, read_ids, read_per_token

Flat: TypeAlias = dict[str, np.ndarray]  # By column, the values of all rows' tokens, end to end.

_USER = "pack"


class Documents(NamedTuple):
    """One document for each row of a span."""

    flat: Flat
    offsets: np.ndarray
    has_targets: np.ndarray  # Which rows say what to train on, by labels or by a loss mask. The others are plain text.


@dataclass(frozen=True)
class DocumentReader:
    """Which columns make a document, and which ids stand around it."""

    start_id: int | None  # Begins each row, unless it begins so already.
    end_id: int | None  # Ends each row that has no labels of its own, unless it ends so already.
    kept: Mapping[str, int]  # The columns that are packed along, each with what pads it.
    reads_labels: bool
    reads_padding: bool  # Tokens at which ``attention_mask`` is 0 are left out.
    masks: tuple[str, ...]  # Tokens at which one of these is 0 are not trained on.

    @property
    def columns(self) -> frozenset[str]:
        optional = [LABELS] * self.reads_labels + [ATTENTION_MASK] * self.reads_padding
        return frozenset([INPUT_IDS, *optional, *self.masks, *self.kept])

    def sizes(self, span: Span) -> np.ndarray:
        """The lengths of the documents, without the work of making them."""
        ids, _ = self._unpadded(span, read_ids(span, INPUT_IDS, _USER))
        lacks_start, lacks_end = self._lacking(span, ids, self._labelled(span))
        return ids.lengths + lacks_start + lacks_end

    def read(self, span: Span) -> Documents:
        stored, labelled = read_ids(span, INPUT_IDS, _USER), self._labelled(span)
        flat = {name: read_per_token(span, name, stored, _USER).values for name in self.kept}
        if labelled.any():
            flat[LABELS] = signed(read_aligned(span, LABELS, stored, _USER).values)
        masks = [name for name in self.masks if name in span.columns]
        has_targets = np.any([labelled, *(list_lengths(span.columns[name]) for name in masks)], axis=0)
        flat |= {name: _flags(span, name, stored) for name in masks if name not in flat}

        ids, real = self._unpadded(span, stored)
        flat = {name: values[real] for name, values in flat.items()} | {INPUT_IDS: ids.values}
        lacks_start, lacks_end = self._lacking(span, ids, labelled)
        if lacks_end.any():
            flat = self._inserted(flat, ids, lacks_end, self.end_id, self.end_id, at_start=False)
            ids = Ragged(flat[INPUT_IDS], offsets_of(ids.lengths + lacks_end))
        if lacks_start.any():
            labels = np.where(labelled[lacks_start], IGNORED_LABEL, self.start_id or 0)
            flat = self._inserted(flat, ids, lacks_start, self.start_id, labels, at_start=True)
            ids = Ragged(flat[INPUT_IDS], offsets_of(ids.lengths + lacks_start))

        flat.setdefault(LABELS, ids.values)
        for name in masks:
            trained = flat[name] if name in self.kept else flat.pop(name)
            flat[LABELS] = np.where(trained, signed(flat[LABELS]), IGNORED_LABEL)
        return Documents(flat, ids.offsets, has_targets)

    def inner_ends(self, span: Span, documents: Documents) -> np.ndarray | None:
        """For each token, whether it ends a document within running text. None if there is no such text."""
        if not (is_running := _is_running(span)).any():
            return None
        return (documents.flat[INPUT_IDS] == self.end_id) & is_running.repeat(np.diff(documents.offsets))

    def _labelled(self, span: Span) -> np.ndarray:
        has_column = self.reads_labels and LABELS in span.columns
        return is_present(span.columns[LABELS]) if has_column else np.zeros(len(span), bool)

    def _unpadded(self, span: Span, ids: Ragged) -> tuple[Ragged, np.ndarray | slice]:
        """The ids that are not padding, and what picks them."""
        if not self.reads_padding or ATTENTION_MASK not in span.columns:
            return ids, slice(None)
        real = _flags(span, ATTENTION_MASK, ids)
        return Ragged(ids.values[real], offsets_of(real)[ids.offsets]), real

    def _lacking(self, span: Span, ids: Ragged, labelled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that get a start token, and those that get an end token."""
        filled, is_document = ids.lengths > 0, ~_is_running(span)

        def lacks(id: int | None, places: np.ndarray) -> np.ndarray:
            found = np.full(len(filled), id is not None)
            if id is not None:
                found[filled] = ids.values[places[filled]] != id
            return found

        # Whatever made a row's labels has decided how it ends, and whether it is empty.
        starts, ends = lacks(self.start_id, ids.offsets[:-1]), lacks(self.end_id, ids.offsets[1:] - 1)
        return starts & is_document & (filled | ~labelled), ends & is_document & ~labelled

    def _inserted(
        self, flat: Flat, ids: Ragged, rows: np.ndarray, id: int | None, label: np.ndarray | int | None, at_start: bool
    ) -> Flat:
        """The columns with ``id`` added to one end of some rows. It takes its neighbour's weights."""
        places, filled = (ids.offsets[:-1] if at_start else ids.offsets[1:])[rows], ids.lengths[rows] > 0
        result = {}
        for name, values in flat.items():
            if name in (INPUT_IDS, LABELS):
                result[name] = inserted(signed(values), places, np.asarray(id if name == INPUT_IDS else label))
            else:
                added = np.full(len(places), self.kept.get(name, True), values.dtype)
                added[filled] = values[places[filled] - (not at_start)]
                result[name] = inserted(values, places, added)
        return result


def _is_running(span: Span) -> np.ndarray:
    """Which rows are cut anywhere from a file's ids. They hold their documents' start and end tokens already."""
    found, numbers = np.zeros(len(span), bool), span.marks[:, ROW]
    for number, source in enumerate(span.sources):
        for rows in source.running:
            found |= (span.marks[:, SOURCE] == number) & (rows.start <= numbers) & (numbers < rows.stop)
    return found


def _flags(span: Span, name: str, ids: Ragged) -> np.ndarray:
    """For each token, whether a mask is set. It is set throughout the rows that have no such mask."""
    flags, has_mask = np.ones(len(ids.values), bool), list_lengths(span.columns[name]) > 0
    if has_mask.all():
        return read_per_token(span, name, ids, _USER).values != 0
    if len(rows := np.flatnonzero(has_mask)):
        masked = span.only([name]).take(rows)
        flags[has_mask.repeat(ids.lengths)] = read_per_token(masked, name, ids.take(rows), _USER).values
    return flags


def signed(values: np.ndarray) -> np.ndarray:
    """Stored ids may be of a type, such as uint16, that has no room for -100 or for an added token."""
    return values.astype(np.int32 if np.can_cast(values.dtype, np.int32) else np.int64, copy=False)
