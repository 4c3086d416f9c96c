"""``preview``: a few rows, from their source to their tokens."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import accumulate, groupby, islice, pairwise, takewhile
from typing import Any, NamedTuple

from streamds.arguments import whole_number
from streamds.columns.arrays import ABSENT
from streamds.columns.span import ROW, SOURCE, Span
from streamds.columns.values import decode_values
from streamds.display import count, spelled
from streamds.execution import run
from streamds.inspection.page import Field, Fields, Note, Page, PageBlock, PageSection, Pictures
from streamds.inspection.tracing import Lost, Silent, before_batching, trace_columns, traced, traits_along
from streamds.recipe.nodes import Recipe, Source, sources_of, walk
from streamds.recipe.style import INPUT_IDS, LABELS, TOKEN_TYPE_IDS
from streamds.recipe.trace import Trace
from streamds.recipe.traits import IGNORED_LABEL, Tokens
from streamds.stages.ids import as_python
from streamds.stages.provenance import PIECES, pieces_of
from streamds.text import Tokenizer

_EDGE_TOKENS = 48  # Of a long run, this many are shown from each end.
_MOST_RUNS = 24
_MOST_PIECES = 6
_MOST_SHARING = 12  # Tokens in a row of which none ends where a character does.


class PackedPart(NamedTuple):
    """The part of a packed row that one source row gave."""

    task: str
    row: int
    start: int  # Among that row's tokens.
    length: int
    cut: int  # Tokens that ``tokenize`` had cut from that row.


@dataclass
class PreviewRow:
    """One row of a preview, at each step from its source to its tokens."""

    task: str
    row: int  # In its split. For a packed row, that of its first piece.
    values: dict[str, Any]  # The row as the stream gives it.
    source: dict[str, Any] = field(default_factory=dict)
    prompt: dict[str, Any] = field(default_factory=dict)
    tokens: dict[str, list[str]] = field(default_factory=dict)  # By column of ids.
    trained: dict[str, list[bool]] = field(default_factory=dict)  # Beside the tokens, for columns that have a loss.
    cut: dict[str, list[str]] = field(default_factory=dict)  # By field of text.
    pieces: list[PackedPart] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    answers: dict[int, str] = field(default_factory=dict)  # By place in ``input_ids``: a label that is not the token.
    lines: list[int] = field(default_factory=list)  # If ``input_ids`` has several sequences, the bounds of these.


class Preview(Page):
    """What ``stream.preview()`` returns. Print it, or read its ``rows``."""

    def __init__(self, rows: list[PreviewRow], sources: dict[str, Source], full: bool) -> None:
        self.rows, self._sources, self._full = rows, sources, full

    def _content(self) -> tuple[str, list[PageBlock]]:
        title = f"Preview of {count(len(self.rows), 'row')}" if self.rows else "There are no rows to show."
        sections: list[PageBlock] = []
        for number, row in enumerate(self.rows):
            heading = f"Packed row {number}" if row.pieces else self._origin(row.task, row.row)
            sections.append(PageSection(heading, list(self._packed(row) if row.pieces else self._single(row))))
        return title, sections

    def _single(self, row: PreviewRow) -> Iterator[PageBlock]:
        labels = self._sources[row.task].traits.label_names
        shown = {*row.tokens, *row.prompt, *([LABELS, TOKEN_TYPE_IDS] if INPUT_IDS in row.tokens else [])}
        stored = {name: spelled(value) for name, value in ({"task": row.task} | row.source).items()}
        added = {name: v for name, v in row.values.items() if name not in shown and spelled(v) != stored.get(name)}
        for title, values in (("source", row.source), ("prompt", row.prompt), ("computed", added)):
            names = labels if title == "source" else {}
            if pairs := [(name, spelled(value, names.get(name, ()))) for name, value in values.items()]:
                yield Fields(pairs, self._full, title)
        yield Pictures(row.source | row.values)
        for name, tokens in row.tokens.items():
            lines = row.lines if name == INPUT_IDS else []
            for line, (start, stop) in enumerate(pairwise(lines or [0, len(tokens)])):
                title = f"{name}{f'[{line}]' if lines else ''}: {count(stop - start, 'token')}"
                title += f", {sum(row.trained[name][start:stop]):,} trained on" if name in row.trained else ""
                yield Fields(self._runs(row, name, range(start, stop)), True, title)
        for name, tokens in row.cut.items():
            yield Fields([("cut", self._shortened(tokens))], True, f"{count(len(tokens), 'token')} cut from {name}")
        yield from map(Note, row.notes)

    def _packed(self, row: PreviewRow) -> Iterator[PageBlock]:
        used, length = sum(piece.length for piece in row.pieces), len(row.values.get(INPUT_IDS, ()))
        facts = [f"{count(used, 'token')} joined from {count(len(row.pieces), 'row')}"]
        facts += [f"{sum(row.trained[INPUT_IDS]):,} trained on"] if INPUT_IDS in row.trained else []
        yield Note(", ".join([*facts, f"{max(length - used, 0):,} of padding"]))
        shown, start = row.pieces if self._full else row.pieces[:_MOST_PIECES], 0
        for piece in shown:
            title = self._origin(piece.task, piece.row)
            title += f": its tokens {piece.start:,} to {piece.start + piece.length - 1:,}"
            title += " (it began in an earlier pack)" if piece.start else ""
            title += f"; tokenize cut {piece.cut:,} more" if piece.cut else ""
            is_whole = INPUT_IDS in row.tokens and length >= used
            runs = self._runs(row, INPUT_IDS, range(start, start + piece.length)) if is_whole else []
            yield Fields(runs, True, title)
            start += piece.length
        if len(shown) < len(row.pieces):
            yield Note(f"... and {len(row.pieces) - len(shown):,} more rows")
        if length < used:
            yield from self._single(row)
        else:
            yield from map(Note, row.notes)

    def _runs(self, row: PreviewRow, name: str, places: range) -> list[Field]:
        """The tokens at these places, in runs of those that are trained on and those that are not."""
        answers = row.answers if name == INPUT_IDS else {}
        tokens, trained = row.tokens[name], None if answers else row.trained.get(name)
        runs: list[Field] = []
        for kind, own in groupby(places, lambda at: "trained" if trained and trained[at] else "input"):
            marked = [f"{tokens[at]}→{answers[at]}" if at in answers else tokens[at] for at in own]
            runs.append((kind, self._shortened(marked)))
        if len(runs) > _MOST_RUNS and not self._full:
            runs[_MOST_RUNS - 4 : -4] = [("...", f"{len(runs) - _MOST_RUNS:,} more stretches")]
        return runs

    def _origin(self, task: str, row: int) -> str:
        reader = self._sources[task].reader
        place = reader.locate(row)
        return place[0].upper() + place[1:] + (f"{' of' if reader.is_exact else ', in'} {task}" if task else "")

    def _shortened(self, tokens: list[str]) -> list[str]:
        if self._full or len(tokens) <= 2 * _EDGE_TOKENS + 8:
            return tokens
        return [*tokens[:_EDGE_TOKENS], f"... {len(tokens) - 2 * _EDGE_TOKENS:,} more ...", *tokens[-_EDGE_TOKENS:]]


def preview(recipe: Recipe, n: int, full: bool) -> Preview:
    n = whole_number("n", n)
    lost: Lost = {}
    node = before_batching(recipe.node)
    sources, rows = sources_of(node), list[PreviewRow]()
    # A mixture's own tokens are None if some task has none, so each task keeps the last that it had.
    tokens = {task: [each.tokens for each in traits_along(node, task) if each.tokens][-1:] for task in sources}
    is_masked = any(found.traits.tokens and found.traits.tokens.masked for _, found in walk(node))
    spans = run.spans(Recipe(traced(node, lost), recipe.epoch), counters=Silent())
    with closing(spans):
        for single in islice((span.slice(at, at + 1) for span in spans for at in range(len(span))), n):
            row = _row(single, sources, lost)
            for own in tokens[row.task]:
                _add_tokens(row, own, is_masked)
            rows.append(row)
    return Preview(rows, sources, full)


def _row(span: Span, sources: dict[str, Source], lost: Lost) -> PreviewRow:
    task, number = span.sources[span.marks[0, SOURCE]].name, int(span.marks[0, ROW])
    row = PreviewRow(task, number, span.rows()[0])
    if PIECES in span.columns and span.columns[PIECES][0] is not ABSENT:
        row.pieces = [
            PackedPart(span.sources[source].name, at, start, length, lost.get((source, at), 0))
            for source, at, start, length in pieces_of(span, None)[0].tolist()
        ]
        return row
    reader, traits = sources[task].reader, sources[task].traits
    stored = reader.row(number, traits.columns if traits.complete else None)
    row.source = {name: value for name, array in stored.items() if (value := decode_values(array)[0]) is not ABSENT}
    for column in trace_columns(span):
        if column[0] is not ABSENT:
            _add_trace(row, *column[0])
    return row


def _add_trace(row: PreviewRow, trace: Trace, index: int) -> None:
    seen = trace.span.slice(index, index + 1).rows()[0]
    # ``tokenize`` may have taken few-shot examples out of a prompt, so what it saw comes last.
    row.prompt |= {name: seen[name] for name in trace.shown if trace.tokenizer is None or name in row.prompt}
    for encoded in trace.encoded:
        assert trace.tokenizer is not None
        row.cut |= {name: spell(trace.tokenizer, ids) for name, ids in encoded.cut(index).items()}
    if trace.in_windows and (first := trace.encoded[0]).lengths[index] > (first.limit or 0):
        row.notes.append(f"This is one of several overlapping windows on {first.lengths[index]:,} tokens.")


def _add_tokens(row: PreviewRow, tokens: Tokens, is_masked: bool) -> None:
    """Spells the row's ids, and marks those that are trained on."""
    style = tokens.style
    for name in (*style.sequences, *(each.column for each in tokens.cells)):
        if name in row.values:
            row.tokens[name] = spell(tokens.tokenizer, _flat(row.values[name]))
    ids, labels = _flat(row.values.get(INPUT_IDS)), _flat(row.values.get(LABELS))
    if not style.has_one_line:
        row.lines = list(accumulate(map(len, row.values.get(INPUT_IDS, ())), initial=0))
    has_token_labels = tokens.has_targets or style.predicts_next_token or bool(row.pieces)
    if style.has_target_sequence and LABELS in row.tokens:
        row.trained[LABELS] = [label != IGNORED_LABEL for label in labels]
    elif LABELS in row.values and len(labels) == len(ids) and has_token_labels:
        row.trained[INPUT_IDS] = [label != IGNORED_LABEL for label in labels]
        places = [at for at, label in enumerate(labels) if label != IGNORED_LABEL]
        if is_masked:
            row.answers = dict(zip(places, spell(tokens.tokenizer, [labels[at] for at in places]), strict=True))
        elif not style.predicts_next_token and any(labels[at] != ids[at] for at in places):
            row.answers = {at: str(labels[at]) for at in places}
    elif style.predicts_next_token and INPUT_IDS in row.tokens:
        row.trained[INPUT_IDS] = [True] * len(ids)
    if row.trained and not any(map(any, row.trained.values())):
        row.notes.append("No token of this row is trained on.")


def _flat(value: Any) -> list[int]:
    """The ids in a list, an array or a tensor of any depth."""
    value = as_python(value)
    if not isinstance(value, list | tuple):
        return [] if value is None else [value]
    return list(value) if all(type(item) is int for item in value) else [id for item in value for id in _flat(item)]


def spell(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """Each token as the text it stands for, with ▁ for a space.

    Where tokens share a character, the first shows their text and the others an ellipsis.
    """
    names = {id: (tokenizer.tokens([id])[0] if id in range(tokenizer.vocab_size) else "") for id in set(ids)}
    texts: list[str] = []
    while (at := len(texts)) < len(ids):
        name = names[ids[at]]
        shown = [name or f"<{ids[at]}>"]
        if not name.isascii() and "▁" not in name:  # Byte-level vocabularies have letters that stand for bytes.
            for size, _ in enumerate(takewhile(names.get, ids[at : at + _MOST_SHARING]), 1):
                if (decoded := tokenizer.decode(ids[at : at + size])) and "\ufffd" not in decoded:
                    shown = [decoded, *"…" * (size - 1)]
                    break
        texts += [text.replace(" ", "▁") for text in shown]
    return texts
