"""``tokenize``: text to unpadded ids, cut to length."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from streamds.arguments import whole_number
from streamds.columns.paths import columns_of
from streamds.columns.ragged import Ragged
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.style import INPUT_IDS, LABELS, TOKEN_TYPE_IDS, Side
from streamds.recipe.trace import Description, Encoded, Trace
from streamds.recipe.traits import IGNORED_LABEL, Tokens, Traits
from streamds.stages.prompt.few_shot import SHOTS, with_fewer_shots
from streamds.stages.tokenize.answers import Locator
from streamds.stages.tokenize.encoders import AnswerEncoder, Encoder, WordEncoder
from streamds.stages.tokenize.sequences import Sequences, Strategy, special_count
from streamds.text import Slot, Tokenizer


@dataclass(frozen=True)
class LengthLimits:
    """What the user asked of the length of sequences."""

    max_length: int | None
    max_target_length: int | None
    truncation: Strategy | None
    sides: Mapping[str, Side]  # By field, the end that is cut.
    overlap: int | None

    def side_of(self, field: str) -> Side:
        return self.sides.get(field, "right")


class Tokenize(RowStage):
    """Makes ``input_ids`` with one encoder and, if the labels are a sequence of their own, those with another."""

    verb = "tokenize"
    traces = True
    releases_gil = True

    def __init__(
        self,
        tokens: Tokens,
        encoder: Encoder,
        target_encoder: Encoder | None,
        limits: LengthLimits,
        locator: Locator,
        type_ids: bool | None,
    ) -> None:
        """``tokens`` has the tokenizer and the style. The columns are added here."""
        self.locator, self.type_ids = locator, type_ids
        self.encoder, self.target_encoder, self.limits = encoder, target_encoder, limits
        self.one_to_one, self.multiplies = limits.overlap is None, limits.overlap is not None
        self.strategy = _strategy(encoder, limits)
        check_room("max_length", limits.max_length, encoder.layout, limits.overlap or 0)
        self._encoders = [encoder]
        if target_encoder is not None:
            check_room("max_target_length", limits.max_target_length, target_encoder.layout)
            self._encoders.append(target_encoder)

        inputs = [INPUT_IDS]
        has_types = tokens.tokenizer.uses_type_ids if encoder.is_pair else any(slot.type_id for slot in encoder.layout)
        if has_types if type_ids is None else type_ids:
            inputs.append(TOKEN_TYPE_IDS)
        if encoder.has_labels or target_encoder is not None:
            inputs.append(LABELS)
        self.tokens = replace(tokens, inputs=tuple(inputs), has_targets=LABELS in inputs, kept=locator.positions)
        if isinstance(encoder, WordEncoder):
            self.tokens = replace(self.tokens, word_labels=encoder.fields[1:])
        self.makes: tuple[str, ...] = (*inputs, *locator.columns)
        self._fields = [field for each in self._encoders for field in each.fields]
        self.reads = {name for each in self._encoders for name in each.columns}
        self.reads.update(columns_of(locator.answers) if locator.answers else ())

    def arguments(self) -> dict[str, object]:
        return {
            "tokenizer": self.tokens.tokenizer.fingerprint,
            "inputs": [encoder.arguments() for encoder in self._encoders],
            "style": self.tokens.style.name,
            "decoder_start_id": self.tokens.decoder_start_id,
            "max_length": self.limits.max_length,
            "max_target_length": self.limits.max_target_length,
            "truncation": self.limits.truncation,
            "sides": dict(self.limits.sides),
            "overlap": self.limits.overlap,
            "token_type_ids": self.type_ids,
            "answers": self.locator.answers,
            "offsets": self.locator.with_offsets,
        }

    @property
    def revision(self) -> int:
        return sum(encoder.revision for encoder in self._encoders) + (self.locator.answers is not None)

    def describe(self) -> Description:
        shown = ("style", "max_length", "max_target_length", "truncation", "overlap", "answers", "offsets")
        arguments, words = self.arguments(), [self.tokens.tokenizer.name, *map(repr, self._fields)]
        return Description(words, {name: arguments[name] for name in shown})

    def traits(self, before: Traits) -> Traits:
        for path in filter(None, [*self._fields, self.locator.answers]):
            before.require_path(path, self.verb)
        if before.tokens and before.tokens.has_targets and not self.tokens.has_targets:
            raise StreamdsError(
                "These rows have labels that belong to the input_ids which this tokenize would replace. Drop the "
                "labels first, or encode the second text beside the first with columns=."
            )
        return with_tokens(before, self.tokens, self.makes)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        with reporting_engine(self.encoder.tokenizer, counters):
            span, encoded = self._encode_columns(span, counters)
        count_losses(span, encoded, counters)
        sequences, counts = Sequences(encoded[0].kept, self.encoder.layout), np.ones(len(span), np.int64)
        if (limit := self.limits.max_length) is not None and (overlap := self.limits.overlap) is not None:
            self._require_room(span, sequences, limit, overlap)
            side = self.limits.side_of(self.encoder.fields[self._part_to_cut])
            sequences, counts = sequences.windows(self._part_to_cut, limit, overlap, side)
        parents = np.arange(len(span)).repeat(counts)
        located = self.locator.locate(span, sequences, parents, self._part_to_cut, counters)
        if self.multiplies:
            span = span.only(wanted).expand(counts)

        made = sequences.laid_out(TOKEN_TYPE_IDS in self.tokens.inputs)
        if self.target_encoder is not None:
            targets = Sequences((encoded[1].kept[0].take(parents),), self.target_encoder.layout)
            made[LABELS] = targets.laid_out()[INPUT_IDS]
        if LABELS in made:
            self._count_untrained(span, made[LABELS], counters)
        return span.with_columns({name: ids.to_arrow() for name, ids in made.items()} | located)

    def trace(self, before: Span, after: Span) -> Trace:
        span, encoded = self._encode_columns(before, Counters())
        shown = tuple(field for each in encoded for field in each.fields)
        return Trace(span, shown, self.tokens.tokenizer, tuple(encoded), self.multiplies)

    def _encode_columns(self, span: Span, counters: Counters) -> tuple[Span, list[Encoded]]:
        """The rows, and their ids before and after truncation: ``input_ids``, and then a target's ``labels``."""
        limit = self.limits.max_length
        span, whole = self._encode_with_fitting_shots(span, counters)
        kept = whole if self.multiplies else self._truncate(span, whole, self.encoder, "max_length", limit)
        fields = self.encoder.fields[: len(whole.parts)]
        encoded = [Encoded(INPUT_IDS, fields, limit, whole.lengths, whole.parts, kept.parts)]
        if (encoder := self.target_encoder) is not None:
            whole, limit = encoder.encode(span, counters), self.limits.max_target_length
            kept = self._truncate(span, whole, encoder, "max_target_length", limit)
            encoded.append(Encoded(LABELS, encoder.fields, limit, whole.lengths, whole.parts, kept.parts))
        return span, encoded

    def _encode(self, span: Span, counters: Counters) -> Sequences:
        return self.encoder.encode(span, counters)

    def _encode_with_fitting_shots(self, span: Span, counters: Counters) -> tuple[Span, Sequences]:
        """The rows and their sequences, once prompts that were too long have lost some of their examples."""
        limit, sequences = self.limits.max_length, self._encode(span, counters)
        if SHOTS not in span.columns:
            return span, sequences

        def too_long(rows: Span) -> np.ndarray:
            return self._encode(rows, Counters()).lengths > limit

        changed = 0
        if limit is not None:
            span, changed = with_fewer_shots(span, sequences.lengths > limit, self.encoder.columns, too_long)
            counters.count("rows_with_fewer_shots", changed)
        span = span.without([SHOTS])
        return span, self._encode(span, Counters()) if changed else sequences

    def _truncate(self, span: Span, sequences: Sequences, encoder: Encoder, name: str, limit: int | None) -> Sequences:
        """``name`` is the argument that set the limit."""
        if limit is None or not must_cut(span, sequences.lengths, name, limit, self.strategy):
            return sequences
        if self.strategy == "prompt_first":
            cut = sequences.with_prompts_cut(limit, encoder.tokenizer.bos_id)
            rows = np.flatnonzero(cut.parts[0].starts > sequences.parts[0].starts)
            if encoder.has_labels and (with_tools := sequences.with_tools.intersection(rows.tolist())):
                raise StreamdsError(
                    f"Cutting {span.locate(min(with_tools))} to {name}={limit} would train calls without the "
                    f"definitions of their tools. Raise {name}, or filter such rows out."
                )
            return cut
        if self.strategy in ("only_first", "only_second") and len(sequences.parts) == 2:
            self._require_room(span, sequences, limit, 0)
        sides = [self.limits.side_of(field) for field in encoder.fields]
        return sequences.truncated(limit, self.strategy, sides, favours_first=encoder.tokenizer.is_python)

    @property
    def _part_to_cut(self) -> int:
        return int(self.strategy == "only_second")

    def _require_room(self, span: Span, sequences: Sequences, limit: int, overlap: int) -> None:
        room = sequences.room_for(self._part_to_cut, limit)
        cannot_fit = (sequences.lengths > limit) & (room <= overlap)
        if cannot_fit.any():
            row = int(cannot_fit.argmax())
            cut, kept = self.encoder.fields[self._part_to_cut], self.encoder.fields[1 - self._part_to_cut]
            advice = "lower overlap" if overlap else 'cut both with truncation="longest_first"'
            raise StreamdsError(
                f"{span.locate(row)} cannot fit max_length={limit} by cutting only {cut!r}: {kept!r} and the special "
                f"tokens take {limit - room[row]}. Raise max_length, {advice}, or filter such rows out."
            )

    def _count_untrained(self, span: Span, labels: Ragged, counters: Counters) -> None:
        trained, starts = labels.values != IGNORED_LABEL, labels.offsets[:-1][labels.lengths > 0]
        if self.tokens.style.predicts_next_token:
            trained[starts] = False  # Nothing predicts a row's first token.
        untrained = labels.lengths == 0
        untrained[~untrained] = ~np.logical_or.reduceat(trained, starts)
        _count_rows("rows_without_target", "has no token to train on", span, untrained, counters)


def _strategy(encoder: Encoder, limits: LengthLimits) -> Strategy:
    is_answer = isinstance(encoder, AnswerEncoder)
    strategy: Strategy = limits.truncation or ("joined" if is_answer else "longest_first")
    has_two_parts = is_answer or encoder.is_pair
    if limits.overlap is not None and strategy == "longest_first":
        strategy = "only_second" if has_two_parts else "only_first"
    if strategy == "only_second" and not has_two_parts:
        raise StreamdsError('truncation="only_second" needs a pair, or a target with style="causal".')
    if limits.overlap is not None and strategy == "joined":
        raise StreamdsError('With a causal target, overlap needs truncation="only_first" or "only_second".')
    return strategy


def check_room(name: str, limit: int | None, layout: tuple[Slot, ...], overlap: int = 0) -> None:
    if limit is not None and limit <= special_count(layout) + overlap:
        taken = f"{special_count(layout)} special tokens" + (f" and overlap={overlap}" if overlap else "")
        raise StreamdsError(f"{name}={limit} leaves no room for text beside {taken}. Raise it.")


def with_tokens(before: Traits, tokens: Tokens, made: Sequence[str]) -> Traits:
    """The traits of rows with new ``input_ids``. The cells that were tokenized earlier stay."""
    cells = before.tokens.cells if before.tokens else ()
    tokens = replace(tokens, inputs=(*tokens.inputs, *(each.column for each in cells)), cells=cells)
    return replace(before.adding(made), tokens=tokens)


def must_cut(
    span: Span, lengths: np.ndarray, name: str, limit: int, truncation: str | None, lines: np.ndarray | None = None
) -> bool:
    """Whether any length is over the argument ``name``. If rows have several, ``lines`` says where each row's begin."""
    too_long = np.flatnonzero(lengths > limit)
    if len(too_long) and truncation == "error":
        row = too_long[0] if lines is None else np.searchsorted(lines, too_long[0], "right") - 1
        raise StreamdsError(
            f"{span.locate(row)} has {lengths[too_long[0]]} tokens, more than {name}={limit}, and truncation is "
            f'"error". Raise {name}, or choose another truncation.'
        )
    return len(too_long) > 0


def count_losses(span: Span, encoded: Sequence[Encoded], counters: Counters) -> None:
    if limited := [each for each in encoded if each.limit is not None]:
        lost = np.sum([each.lost() for each in limited], axis=0)
        counters.count("truncated_tokens", lost.sum())
        _count_rows("truncated_rows", "was too long, so tokenize cut it", span, lost > 0, counters)


def _count_rows(name: str, problem: str, span: Span, flags: np.ndarray, counters: Counters) -> None:
    """The two counts share a notice, since the first is the usual cause of the second."""
    counters.count(name, np.count_nonzero(flags))
    if flags.any():
        counters.notices.setdefault(
            "tokenize",
            f"{span.locate(int(flags.argmax()))} {problem}. Loader.stats counts rows that were cut as truncated_rows, "
            "and those left with no target as rows_without_target; a batch of only these has a loss of NaN.",
        )


@contextmanager
def reporting_engine(tokenizer: Tokenizer, counters: Counters) -> Iterator[None]:
    """Note which engine encodes within the block, and count the texts that it leaves to the reference."""
    guarded = tokenizer.guarded_texts
    yield
    counters.facts["engine"] = tokenizer.engine
    if tokenizer.guarded_texts > guarded:
        counters.count("texts_sent_to_reference", tokenizer.guarded_texts - guarded)


def decoder_start(tokenizer: Tokenizer, given: int | None) -> int | None:
    """The first of ``decoder_input_ids``. A user's False, like a config without one, leaves them to the model."""
    if given is False:
        return None
    return tokenizer.decoder_start_id if given is None else whole_number("decoder_start_id", given)
