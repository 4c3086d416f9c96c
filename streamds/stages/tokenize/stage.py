"""``tokenize``: text to unpadded ids, cut to length."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from streamds.arguments import whole_number
from streamds.columns.paths import columns_of, require_field
from streamds.columns.ragged import Ragged
from streamds.columns.span import Span
from streamds.errors import StreamdsError, notice
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.traits import IGNORED_LABEL, Tokens, Traits
from streamds.stages.prompt.few_shot import SHOTS, with_fewer_shots
from streamds.stages.tokenize.encoders import AnswerEncoder, Encoder
from streamds.stages.tokenize.sequences import Sequences, count_by_row, special_count
from streamds.text import Piece, Tokenizer

TRUNCATIONS = ("longest_first", "only_first", "only_second", "error")


@dataclass(frozen=True)
class Limits:
    max_length: int | None
    max_target_length: int | None
    truncation: str | None
    sides: Mapping[str, str]  # By field.
    overlap: int | None

    def side_of(self, field: str) -> str:
        return self.sides.get(field, "right")


class Tokenize(RowStage):
    verb = "tokenize"

    def __init__(
        self,
        tokenizer: Tokenizer,
        encoder: Encoder,
        target_encoder: Encoder | None,
        limits: Limits,
        style: str | None,
        decoder_start_id: int | None,
        padding_side: str,
    ) -> None:
        self.encoder, self.target_encoder, self.limits = encoder, target_encoder, limits
        self.one_to_one, self.multiplies = limits.overlap is None, limits.overlap is not None
        has_two_parts = any(piece.sequence == 1 for piece in encoder.layout)
        is_answer = isinstance(encoder, AnswerEncoder)
        self.strategy = limits.truncation or ("joined" if is_answer else "longest_first")
        if limits.overlap is not None and self.strategy == "longest_first":
            self.strategy = "only_second" if has_two_parts else "only_first"
        if self.strategy == "only_second" and not has_two_parts:
            raise StreamdsError('truncation="only_second" needs a pair, or a target with style="causal".')
        if limits.overlap is not None and self.strategy == "joined":
            raise StreamdsError('With a causal target, overlap needs truncation="only_first" or "only_second".')
        check_room("max_length", limits.max_length, encoder.layout, limits.overlap or 0)
        if target_encoder is not None:
            check_room("max_target_length", limits.max_target_length, target_encoder.layout)

        has_targets = encoder.has_labels or target_encoder is not None
        has_type_ids = has_two_parts and not is_answer and tokenizer.uses_type_ids
        inputs = ("input_ids", *["token_type_ids"] * has_type_ids, *["labels"] * has_targets)
        self.tokens = Tokens(tokenizer, inputs, style, has_targets, decoder_start_id, padding_side=padding_side)

    @property
    def _encoders(self) -> list[Encoder]:
        return [self.encoder] if self.target_encoder is None else [self.encoder, self.target_encoder]

    @staticmethod
    def _columns(encoder: Encoder) -> list[str]:
        fields = encoder.fields + encoder.optional_fields
        return list(dict.fromkeys(name for field in fields for name in columns_of(field)))

    def arguments(self) -> dict[str, Any]:
        return {
            "tokenizer": self.tokens.tokenizer.fingerprint,
            "inputs": [encoder.arguments() for encoder in self._encoders],
            "style": self.tokens.style,
            "decoder_start_id": self.tokens.decoder_start_id,
            **asdict(self.limits),
        }

    def traits(self, before: Traits) -> Traits:
        for encoder in self._encoders:
            for field in encoder.fields:
                require_field(before, field, self.verb)
        if before.tokens and before.tokens.has_targets and not self.tokens.has_targets:
            raise StreamdsError(
                "These rows have labels that belong to the input_ids which this tokenize would replace. Drop the "
                "labels first, or encode the second text beside the first with columns=."
            )
        cells = before.tokens.cells if before.tokens else ()
        tokens = replace(self.tokens, inputs=(*self.tokens.inputs, *(each.column for each in cells)), cells=cells)
        return replace(before.adding(self.tokens.inputs), tokens=tokens)

    def needs(self, wanted: Wanted) -> Wanted:
        if wanted is None:
            return None
        read = {name for encoder in self._encoders for name in self._columns(encoder)}
        return wanted - set(self.tokens.inputs) | read

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        max_length, overlap = self.limits.max_length, self.limits.overlap
        lost, targets = np.zeros(len(span), np.int64), None
        with reporting_engine(self.encoder.tokenizer, counters):
            span, whole = self._encode_with_fitting_shots(span, counters)
            if self.target_encoder is not None:
                answers = self.target_encoder.encode(span, counters)
                cut = self._truncate(span, answers, self.target_encoder, "max_target_length")
                targets, lost = cut.laid_out()["input_ids"], answers.lengths - cut.lengths
        counts = None
        if max_length is not None and overlap is not None:
            self._require_room(span, whole, max_length, overlap)
            side = self.limits.side_of(self.encoder.fields[self._part_to_cut])
            sequences, counts = whole.windows(self._part_to_cut, max_length, overlap, side)
        else:
            sequences = self._truncate(span, whole, self.encoder, "max_length")
            lost = lost + whole.lengths - sequences.lengths
        if max_length is not None or self.limits.max_target_length is not None:
            count_losses(span, lost, counters)
        if counts is not None:
            targets = None if targets is None else targets.take(np.repeat(np.arange(len(span)), counts))
            span = span.only(wanted).expand(counts)

        made = sequences.laid_out("token_type_ids" in self.tokens.inputs)
        if targets is not None:
            made["labels"] = targets
        if "labels" in made:
            self._count_untrained(span, made["labels"], counters)
        return span.with_columns({name: ids.to_arrow() for name, ids in made.items()})

    def trace(self, span: Span) -> tuple[Span, list[tuple[Encoder, Sequences, Sequences]]]:
        """The rows as they are encoded, and each encoder's sequences before and after truncation."""
        span, whole = self._encode_with_fitting_shots(span, Counters())
        kept = whole if self.multiplies else self._truncate(span, whole, self.encoder, "max_length")
        traced = [(self.encoder, whole, kept)]
        if (encoder := self.target_encoder) is not None:
            whole = encoder.encode(span, Counters())
            traced.append((encoder, whole, self._truncate(span, whole, encoder, "max_target_length")))
        return span, traced

    def _encode_with_fitting_shots(self, span: Span, counters: Counters) -> tuple[Span, Sequences]:
        limit, sequences = self.limits.max_length, self.encoder.encode(span, counters)
        if SHOTS not in span.columns:
            return span, sequences

        def too_long(rows: Span) -> np.ndarray:
            return self.encoder.encode(rows, Counters()).lengths > limit

        changed = 0
        if limit is not None:
            span, changed = with_fewer_shots(span, sequences.lengths > limit, self._columns(self.encoder), too_long)
            counters.count("rows_with_fewer_shots", changed)
        span = replace(span, columns={name: column for name, column in span.columns.items() if name != SHOTS})
        return span, self.encoder.encode(span, Counters()) if changed else sequences

    def _truncate(self, span: Span, sequences: Sequences, encoder: Encoder, name: str) -> Sequences:
        limit, lengths = getattr(self.limits, name), sequences.lengths
        if limit is None or lengths.max() <= limit:
            return sequences
        if self.strategy == "error":
            row = int(np.argmax(lengths > limit))
            raise too_long_error(span, row, lengths[row], name, limit)
        if self.strategy.startswith("only") and len(sequences.parts) == 2:
            self._require_room(span, sequences, limit, 0)
        sides = [self.limits.side_of(field) for field in encoder.fields]
        return sequences.truncated(limit, self.strategy, sides, favours_first=encoder.tokenizer.is_python)

    @property
    def _part_to_cut(self) -> int:
        return int(self.strategy == "only_second")

    def _require_room(self, span: Span, sequences: Sequences, limit: int, overlap: int) -> None:
        room = sequences.room_for(self._part_to_cut, limit)
        for row in np.flatnonzero((sequences.lengths > limit) & (room <= overlap))[:1]:
            cut, kept = self.encoder.fields[self._part_to_cut], self.encoder.fields[1 - self._part_to_cut]
            advice = "lower overlap" if overlap else 'cut both with truncation="longest_first"'
            raise StreamdsError(
                f"{span.locate(row)} cannot fit max_length={limit} by cutting only {cut!r}: {kept!r} and the special "
                f"tokens take {limit - room[row]}. Raise max_length, {advice}, or filter such rows out."
            )

    def _count_untrained(self, span: Span, labels: Ragged, counters: Counters) -> None:
        trained = labels.values != IGNORED_LABEL
        if self.tokens.style == "causal":
            trained[labels.offsets[:-1][labels.lengths > 0]] = False  # Nothing predicts a row's first token.
        untrained = count_by_row(trained, labels.offsets) == 0
        _count_rows("rows_without_target", "has no token to train on", span, untrained, counters)


def check_room(name: str, limit: int | None, layout: tuple[Piece, ...], overlap: int = 0) -> None:
    if limit is not None and limit <= special_count(layout) + overlap:
        taken = f"{special_count(layout)} special tokens" + (f" and overlap={overlap}" if overlap else "")
        raise StreamdsError(f"{name}={limit} leaves no room for text beside {taken}. Raise it.")


def too_long_error(span: Span, row: int, length: int, name: str, limit: int) -> StreamdsError:
    return StreamdsError(
        f'{span.locate(row)} has {length} tokens, more than {name}={limit}, and truncation is "error". '
        f"Raise {name}, or choose another truncation."
    )


def count_losses(span: Span, lost: np.ndarray, counters: Counters) -> None:
    counters.count("truncated_tokens", lost.sum())
    _count_rows("truncated_rows", "was too long, so tokenize cut it", span, lost > 0, counters)


def _count_rows(name: str, problem: str, span: Span, flags: np.ndarray, counters: Counters) -> None:
    """The two counts share a notice, since the first is the usual cause of the second."""
    counters.count(name, np.count_nonzero(flags))
    if flags.any():
        counters.notices.setdefault(
            "tokenize",
            f"{span.locate(int(flags.argmax()))} {problem}. Loader.stats counts rows that were cut as truncated_rows, "
            "and those left with no target as rows_without_target; a batch of only these has a loss of NaN. To lose "
            'less, raise max_length or pass truncation_side="left".',
        )


@contextmanager
def reporting_engine(tokenizer: Tokenizer, counters: Counters) -> Iterator[None]:
    guarded = tokenizer.guarded_texts
    yield
    counters.facts["engine"] = tokenizer.engine
    if tokenizer.guarded_texts > guarded:
        counters.count("texts_sent_to_reference", tokenizer.guarded_texts - guarded)


def decoder_start(tokenizer: Tokenizer, given: int | None) -> int | None:
    if given is False:
        return None
    if given is not None:
        return whole_number("decoder_start_id", given)
    if tokenizer.decoder_start_id is None:
        notice(
            f"no config of {tokenizer.name!r} gives the id that its decoder starts with, so batches have no "
            "decoder_input_ids. A transformers model makes them from the labels. To get them, pass "
            "decoder_start_id=model.config.decoder_start_token_id; to go without and not be told, False."
        )
    return tokenizer.decoder_start_id
