"""Where tokens lie in their texts: ``offset_mapping``, and the positions of answers for question answering."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.paths import read_field, read_texts, shown
from streamds.columns.ragged import Ragged, offsets_of, ranges
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.style import END_POSITIONS, START_POSITIONS
from streamds.stages.tokenize.encoders import Encoder
from streamds.stages.tokenize.sequences import Sequences, count_by_row

OFFSET_MAPPING = "offset_mapping"
_USER = "tokenize"


@dataclass(frozen=True)
class Locator:
    """Makes the columns of ``offsets=True`` and ``answers=`` for the sequences of a plain text or pair."""

    encoder: Encoder
    with_offsets: bool
    answers: str | None  # The path of the answers. With neither, it makes nothing.

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.positions, OFFSET_MAPPING) if self.with_offsets else self.positions

    @property
    def positions(self) -> tuple[str, ...]:
        return () if self.answers is None else (START_POSITIONS, END_POSITIONS)

    def locate(
        self, span: Span, sequences: Sequences, parents: np.ndarray, context: int, counters: Counters
    ) -> dict[str, pa.Array]:
        """Sequence ``i`` comes from row ``parents[i]`` of the span. ``context`` is the part that holds the answers."""
        # Beside each part's ids, the start and the end of each token in characters.
        offsets = {
            number: self.encoder.tokenizer.character_offsets(read_texts(span, field, _USER))
            for number, field in enumerate(self.encoder.fields)
            if self.with_offsets or (number == context and self.answers is not None)
        }
        made: dict[str, pa.Array] = {}
        if self.answers is not None:
            answers = self._read_answers(span, self.answers, self.encoder.fields[context], counters)[parents]
            made |= self._positions(sequences, context, offsets[context], answers)
        if self.with_offsets:
            made[OFFSET_MAPPING] = _offset_mapping(sequences, offsets)
        return made

    def _read_answers(self, span: Span, path: str, context: str, counters: Counters) -> np.ndarray:
        """The start and the end of each row's first answer in characters, or -1 for a row that has none.

        An answer that is not at its ``answer_start`` is taken from the nearest place that has its text.
        """
        found = np.full((len(span), 2), -1)
        texts = read_texts(span, context, _USER).to_pylist()
        for row, value in enumerate(cols.to_values(read_field(span, path, _USER))):
            match _first_answer(value):
                case ():
                    pass
                case (str(text), int(start)) if start >= 0:
                    if not (whole := texts[row] or "").startswith(text, start):
                        around = whole.rfind(text, 0, start + len(text)), whole.find(text, start)
                        places = [at for at in around if at >= 0]
                        if not places:
                            raise StreamdsError(
                                f"The answer {shown(text)} of {span.locate(row)} is nowhere in its {context!r}. "
                                "Correct it, or filter such rows out."
                            )
                        start = places[np.abs(np.subtract(places, start)).argmin()]
                        counters.count("misplaced_answers", 1)
                    found[row] = start, start + len(text)
                case _:
                    raise StreamdsError(
                        f'tokenize needs answers as {{"text": [...], "answer_start": [...]}} or as a list of such '
                        f"records, but {path!r} of {span.locate(row)} is {shown(value)}."
                    )
        return found

    def _positions(
        self, sequences: Sequences, context: int, offsets: np.ndarray, answers: np.ndarray
    ) -> dict[str, pa.Array]:
        part, (start, end) = sequences.parts[context], answers.T
        tokens, bounds = offsets[ranges(part.starts, part.lengths)], offsets_of(part.lengths)
        begun = count_by_row(tokens[:, 0] <= start.repeat(part.lengths), bounds)
        unfinished = count_by_row(tokens[:, 1] >= end.repeat(part.lengths), bounds)
        is_inside = (begun > 0) & (unfinished > 0)
        # A window without the whole answer points at the classifier's token, which is the first for most models.
        cls = self.encoder.tokenizer.token_id(self.encoder.tokenizer.special_tokens.get("cls_token", ""))
        slot = next((place for place, each in enumerate(sequences.layout) if cls is not None and each.id == cls), 0)
        nowhere, first = sequences.slot_start(slot), sequences.part_start(context)
        return {
            START_POSITIONS: pa.array(np.where(is_inside, first + begun - 1, nowhere)),
            END_POSITIONS: pa.array(np.where(is_inside, first + part.lengths - unfinished, nowhere)),
        }


def _first_answer(value: object) -> tuple[object, ...] | None:
    """Its text and start; nothing if the question has no answer; None if the value has no known form."""
    if isinstance(value, list):
        return _first_answer(value[0]) if value else ()
    if not (isinstance(value, Mapping) and {"text", "answer_start"} <= value.keys()):
        return () if value is None else None
    text, start = (np.asarray(value[key], object).ravel().tolist() for key in ("text", "answer_start"))
    return (*text[:1], *start[:1])


def _offset_mapping(sequences: Sequences, offsets: Mapping[int, np.ndarray]) -> pa.Array:
    bounds = offsets_of(sequences.lengths)
    pairs = np.zeros((bounds[-1], 2), np.int64)  # Special tokens have (0, 0).
    for number, part in enumerate(sequences.parts):
        places = ranges(bounds[:-1] + sequences.part_start(number), part.lengths)
        pairs[places] = offsets[number][ranges(part.starts, part.lengths)]
    inner = Ragged(pairs.ravel(), np.arange(0, pairs.size + 1, 2)).to_arrow()
    return pa.LargeListArray.from_arrays(pa.array(bounds, pa.int64()), inner)
