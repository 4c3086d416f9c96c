"""``tokenize(processor)``: the same encoders as for text, given texts whose placeholders are written out."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.media import MEDIA, Media
from streamds.columns.paths import TEXT, read_field
from streamds.columns.ragged import Ragged, offsets_of
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import Wanted
from streamds.recipe.traits import IGNORED_LABEL
from streamds.stages.ids import list_lengths
from streamds.stages.media.gathering import GatherMedia, mismatch
from streamds.stages.media.late import ids_by_row, media_of
from streamds.stages.media.processor import Processor
from streamds.stages.tokenize.encoders import Encoder
from streamds.stages.tokenize.sequences import Sequences
from streamds.stages.tokenize.stage import Tokenize
from streamds.text import Tokenizer


class _Expanding:
    """Stands in for the tokenizer while one span is encoded. It is given one text for each row.

    Every token of a medium is said to cover its placeholder, so an encoder finds its targets as in any other text.
    """

    def __init__(self, tokenizer: Tokenizer, processor: Processor, span: Span) -> None:
        self._tokenizer, self._processor, self._span = tokenizer, processor, span
        self.media_tokens: dict[int, np.ndarray] = {}  # By row, the places of the tokens that stand for media.

    def __getattr__(self, name: str) -> object:
        return getattr(self._tokenizer, name)

    def encode(self, texts: pa.Array) -> Ragged:
        return self.encode_with_ends(texts)[0]

    def encode_with_ends(
        self, texts: pa.Array, quoted: Mapping[int, np.ndarray] = {}
    ) -> tuple[Ragged, np.ndarray, np.ndarray]:
        # The pieces of a text are plain text and a placeholder in turn.
        short = [re.split(self._processor.pattern, text) for text in cols.to_values(texts)]
        media = media_of(self._span)
        long = [self._written_out(row, pieces, media[row]) for row, pieces in enumerate(short)]
        olds, news = ([offsets_of(np.array([len(x.encode()) for x in row])) for row in each] for each in (short, long))
        moved = {row: at + (news[row] - olds[row])[np.searchsorted(olds[row], at) - 1] for row, at in quoted.items()}
        ids, starts, ends = self._tokenizer.encode_with_ends(pa.array(list(map("".join, long)), TEXT), moved)
        starts, ends = starts.copy(), ends.copy()
        for row in (row for row, own in enumerate(media) if own):
            old, new, own = olds[row], news[row], slice(*ids.offsets[row : row + 2])
            first = np.searchsorted(new[1:-1], starts[own], "right")
            last = np.searchsorted(new[1:-1], ends[own], "left")
            starts[own] = np.where(first % 2, old[first], starts[own] - new[first] + old[first])
            ends[own] = np.where(last % 2, old[last + 1], ends[own] - new[last] + old[last])
            self.media_tokens[row] = np.flatnonzero((first % 2) | (last % 2))
        return ids, starts, ends

    def _written_out(self, row: int, pieces: list[str], media: Media) -> list[str]:
        written = list(pieces)
        for kind, placeholder in self._processor.placeholders.items():
            places = [at for at in range(1, len(pieces), 2) if pieces[at] == placeholder]
            own = [each for each in media if each.kind == kind]
            if len(places) != len(own):
                raise StreamdsError(
                    f"tokenize cannot use the text of {self._span.locate(row)}, in which the template or the data must "
                    f"write {placeholder}: {mismatch(kind, len(places), len(own))}."
                )
            for at, medium in zip(places, own, strict=True):
                written[at] = medium.text
        return written


class TokenizeMedia(Tokenize):
    """Follows ``GatherMedia``. The tokens of media are never targets, and a row that would lose some is refused."""

    def __init__(self, gathering: GatherMedia, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._processor, self._messages, self.releases_gil = gathering.processor, gathering.messages, False

    def _encode(self, span: Span, counters: Counters) -> Sequences:
        tokenizer: Any = _Expanding(self.encoder.tokenizer, self._processor, self._with_own_media(span))
        sequences = replace(self.encoder, tokenizer=tokenizer).encode(span, counters)
        *others, last = sequences.parts  # They are views of one array, and only the last has labels.
        if last.labels is None:
            return sequences
        labels = last.labels.copy()
        for row, places in tokenizer.media_tokens.items():
            labels[sequences.parts[0].starts[row] + places] = IGNORED_LABEL
        return replace(sequences, parts=(*others, last._replace(labels=labels)))

    def _truncate(self, span: Span, sequences: Sequences, encoder: Encoder, name: str, limit: int | None) -> Sequences:
        # Some processors, such as SmolVLM's, come with a tokenizer that cuts from the left.
        from_left = self.limits.truncation is None and self.limits.side_of(encoder.fields[0]) == "left"
        if limit is not None and (from_left or self.strategy == "prompt_first"):
            sequences = sequences.with_media_kept(limit, self._processor.marks, from_left)
        return super()._truncate(span, sequences, encoder, name, limit)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        made = self._with_own_media(super().apply(span, wanted, counters))
        advice = f"max_length={self.limits.max_length} may not cut these. Raise it, or filter such rows out."
        for row, (media, ids) in enumerate(zip(media_of(made), ids_by_row(made, self.verb), strict=True)):
            self._processor.require_whole(media, ids, made.locate(row), advice)
        return made

    def _with_own_media(self, span: Span) -> Span:
        """``train_on="each"`` makes rows that end early, and the media of later messages are not theirs."""
        if self._messages is None:
            return span
        counts = list_lengths(read_field(span, self._messages, self.verb))
        rows = zip(media_of(span), counts, strict=True)
        own = [Media(each for each in media if each.message < count) for media, count in rows]
        return span.with_columns({MEDIA: cols.object_column(own)})
