"""Which source rows, and how many of their tokens, the rows of a span stand for."""

from collections.abc import Mapping
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamds.columns.arrays import Column, object_column
from streamds.columns.media import MEDIA, Media
from streamds.columns.ragged import Ragged, offsets_of
from streamds.columns.span import HIDDEN, KEY, ROW, SOURCE, SourceInfo, Span
from streamds.hashing import scramble
from streamds.recipe.traits import Tokens
from streamds.stages.ids import id_counts
from streamds.stages.styles import style_of

# What each packed row is made of. A piece is a run of one source row's tokens, and takes ``_FIELDS`` integers.
PIECES = HIDDEN + "pieces"
_FIELDS = 4
_SOURCE, _ROW, _START, _LENGTH = range(_FIELDS)


class Origin(NamedTuple):
    """Where a row came from: its task in a mixture (else ``""``), and its number in that task's split."""

    task: str
    row: int


class Piece(NamedTuple):
    """One row's part of a line of a batch: see ``Batch.origins``."""

    task: str
    file: str
    row: int
    start: int
    stop: int


def as_packs(span: Span, columns: Mapping[str, Column], pieces: tuple[np.ndarray, ...], firsts: np.ndarray) -> Span:
    """The span of packs that were made of the rows of ``span``, and have these columns.

    ``pieces`` is each piece's row in ``span``, its start in that row and its length. Pack ``i`` holds the pieces
    ``firsts[i]:firsts[i + 1]``. It has the marks of the first, with random choices of its own.
    """
    rows, starts, lengths = pieces
    fields = np.column_stack([span.marks[rows, SOURCE], span.marks[rows, ROW], starts, lengths])
    marks = span.marks[rows[firsts[:-1]]]
    marks[:, KEY] = scramble(marks[:, KEY].view(np.uint64), starts[firsts[:-1]]).view(np.int64)
    hidden: dict[str, Column] = {PIECES: Ragged(fields.ravel(), firsts * _FIELDS).to_arrow()}
    if MEDIA in span.columns:  # A row that has media is never split.
        own = [each if isinstance(each, Media) else () for each in np.asarray(span.columns[MEDIA])[rows]]
        hidden[MEDIA] = object_column([Media(chain(*own[start:stop])) for start, stop in pairwise(firsts)])
    return Span({**columns, **hidden}, marks, span.sources)


def pieces_of(span: Span, tokens: Tokens | None) -> tuple[np.ndarray, np.ndarray]:
    """One line a piece, and where each row's pieces begin. A row that was never packed is its own one piece."""
    column = span.columns.get(PIECES)
    if isinstance(column, pa.Array):
        flat = Ragged.from_arrow(column)
        return flat.values.reshape(-1, _FIELDS), flat.offsets // _FIELDS
    whole = np.zeros((len(span), _FIELDS), np.int64)
    whole[:, _SOURCE], whole[:, _ROW] = span.marks[:, SOURCE], span.marks[:, ROW]
    whole[:, _LENGTH] = _unpacked_counts(span, tokens)
    if column is None or not len(span):
        return whole, np.arange(len(span) + 1)
    rows = [own if isinstance(own, list) else alone for own, alone in zip(column, whole.tolist(), strict=True)]
    return np.concatenate(rows).reshape(-1, _FIELDS), offsets_of(np.array(list(map(len, rows)))) // _FIELDS


def _unpacked_counts(span: Span, tokens: Tokens | None) -> np.ndarray:
    style, counts = style_of(tokens), np.zeros(len(span), np.int64)
    for name in style.sequences:
        if name in span.columns:
            counts += style.measure(span.columns[name]).tokens
    if tokens is not None and tokens.cells and not counts.all():
        # The ids of ``tokenize(columns=...)`` count only in rows that have no other sequence.
        cells = [span.columns[each.column] for each in tokens.cells if each.column in span.columns]
        counts = np.where(counts, counts, sum(map(id_counts, cells)))
    return counts


def token_counts(span: Span, tokens: Tokens | None = None) -> np.ndarray:
    """Each row's real tokens: those of its style's sequences, less a pack's padding. 0 if it is not tokenized."""
    if PIECES not in span.columns:
        return _unpacked_counts(span, tokens)
    pieces, offsets = pieces_of(span, tokens)
    return np.diff(offsets_of(pieces[:, _LENGTH])[offsets])


def tokens_by_row_number(packs: Span, rows: int) -> np.ndarray:
    """How many tokens the packs hold of each source row, if those are numbered from 0 to ``rows``."""
    pieces, _ = pieces_of(packs, None)
    return np.bincount(pieces[:, _ROW], pieces[:, _LENGTH], minlength=rows)


def task_totals(span: Span, tokens: Tokens | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Source rows and real tokens, each indexed by source. A document that was split counts where it starts."""
    if len(span.sources) == 1 and PIECES not in span.columns:
        return np.array([len(span)]), _unpacked_counts(span, tokens).sum(keepdims=True)
    pieces, _ = pieces_of(span, tokens)
    sources, size = pieces[:, _SOURCE], len(span.sources)
    rows = np.bincount(sources[pieces[:, _START] == 0], minlength=size)
    return rows, np.bincount(sources, pieces[:, _LENGTH], minlength=size).astype(np.int64)


class Origins(NamedTuple):
    """The origins of a span's rows without its data, so that a batch can hold on to them."""

    sources: tuple[SourceInfo, ...]
    pieces: np.ndarray  # Lines that start with (source, row).
    offsets: np.ndarray  # Where each row's pieces begin.
    extents: np.ndarray  # Where each row's tokens start and stop in its line of a batch.
    is_packed: bool

    @classmethod
    def of(cls, span: Span, extents: np.ndarray | None = None) -> "Origins":
        extents = np.zeros((len(span), 2), np.int64) if extents is None else extents
        if PIECES in span.columns:
            return cls(span.sources, *pieces_of(span, None), extents, is_packed=True)
        return cls(span.sources, span.marks[:, [SOURCE, ROW]], np.arange(len(span) + 1), extents, is_packed=False)

    def slice(self, start: int, stop: int) -> "Origins":
        offsets = self.offsets[start : stop + 1]
        pieces = self.pieces[offsets[0] : offsets[-1]]
        return self._replace(pieces=pieces, offsets=offsets - offsets[0], extents=self.extents[start:stop])

    def in_files(self) -> list[list[Piece]]:
        lines: list[list[Piece]] = []
        for own, (start, stop) in zip(np.split(self.pieces, self.offsets[1:-1]), self.extents.tolist(), strict=True):
            edges = (start + offsets_of(own[:, _LENGTH])).clip(max=stop).tolist() if self.is_packed else [start, stop]
            sources = [self.sources[source] for source in own[:, _SOURCE]]
            found = zip(sources, own[:, _ROW].tolist(), pairwise(edges), strict=True)
            lines.append([Piece(source.name, *source.place_of(row), *ends) for source, row, ends in found])
        return lines

    def listed(self) -> list[Origin] | list[list[Origin]]:
        origins = [Origin(self.sources[source].name, row) for source, row in self.pieces[:, :2].tolist()]
        return [origins[start:stop] for start, stop in pairwise(self.offsets)] if self.is_packed else origins
