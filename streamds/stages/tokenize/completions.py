"""``tokenize_completions``: one prompt and several answers, as a sequence for each answer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from streamds.arguments import one_of, whole_number
from streamds.columns.ragged import Part, as_lists
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.style import INPUT_IDS, LABELS
from streamds.recipe.trace import Description, Encoded, Trace
from streamds.recipe.traits import IGNORED_LABEL, Tokens, Traits
from streamds.stages.styles import Completions
from streamds.stages.tokenize.completion_encoder import (
    USER,
    CompletionEncoder,
    Lines,
    count_identical,
    count_rows,
    count_truncation,
)
from streamds.stages.tokenize.encoders import ending_of
from streamds.stages.tokenize.examples import as_texts, read_examples
from streamds.stages.tokenize.options import chat_encoder
from streamds.stages.tokenize.sequences import Sequences, count_by_row, ids_around, layout_of, prompt_share
from streamds.stages.tokenize.stage import check_room, must_cut, reporting_engine, with_tokens
from streamds.text import Tokenizer, load_tokenizer

_INPUTS = (INPUT_IDS, LABELS)
_UNSCORED = "has a completion with no token to score. Such rows are kept"


def completions_stage(before: Traits, given: SimpleNamespace) -> "TokenizeCompletions":
    """The stage of ``Stream.tokenize_completions``, which describes the arguments."""
    encoder = _encoder(before, given)
    style = one_of("style", given.style, (None, "causal", "seq2seq"))
    is_seq2seq = _has_encoder(encoder.tokenizer) if style is None else style == "seq2seq"
    return (Seq2SeqCompletions if is_seq2seq else TokenizeCompletions)(encoder, given)


def _has_encoder(tokenizer: Tokenizer) -> bool:
    """Whether it is the tokenizer of an encoder and decoder. These close each text with their end token."""
    if tokenizer.name == "bytes" or tokenizer.eos_id not in ids_around(tokenizer.layout())[1]:
        return False
    return tokenizer.token_id("<extra_id_0>") is not None or tokenizer.decoder_start_id is not None


def _encoder(before: Traits, given: SimpleNamespace) -> CompletionEncoder:
    prompt, completions = given.prompt, given.completions
    if not isinstance(prompt, str | None):
        raise StreamdsError(f"prompt must be the name of a column, or None, not {prompt!r:.80}.")
    if not (isinstance(completions, Sequence) and completions and all(isinstance(name, str) for name in completions)):
        raise StreamdsError(f"completions must list columns, or name one that holds a list, not {completions!r:.80}.")
    for column in (given.tools, given.system):
        if isinstance(column, str):
            before.require_path(column, USER)
    loaded = load_tokenizer(given.tokenizer, engine=given.engine)
    opening, closing = ids_around(loaded.layout()) if given.add_special_tokens else ([], [])
    chat = {name: getattr(given, name) for name in ("tools", "system", "chat_template", "chat_options")}
    return CompletionEncoder(
        loaded,
        prompt,
        completions if isinstance(completions, str) else tuple(completions),
        tuple(opening),
        ending_of(loaded, closing, "end_token=False") if given.end_token else (),
        partial(chat_encoder, loaded, train_on="all", **chat),
        has_template=bool(loaded.chat_template or given.chat_template),
    )


class TokenizeCompletions(RowStage):
    """Gives each row ``input_ids`` and ``labels`` that hold a list for each of its completions."""

    verb = USER
    traces = True
    makes = _INPUTS
    is_seq2seq = False

    def __init__(self, encoder: CompletionEncoder, given: SimpleNamespace) -> None:
        self.encoder, self.reads = encoder, encoder.columns
        least = len(encoder.opening) + 2
        self.max_length = None if given.max_length is None else whole_number("max_length", given.max_length, least)
        self.truncation = one_of("truncation", given.truncation, ("prompt", "completions", "error"))
        count = None if isinstance(given.completions, str) else len(given.completions)
        style = Completions.of(count, self.is_seq2seq)
        self.tokens = Tokens(encoder.tokenizer, encoder.tokenizer.padding_side, style, _INPUTS, has_targets=True)

    def arguments(self) -> dict[str, object]:
        return {
            **self.encoder.arguments(),
            "max_length": self.max_length,
            "truncation": self.truncation,
            "seq2seq": self.is_seq2seq,
        }

    @property
    def revision(self) -> int:
        return self.encoder.revision

    def describe(self) -> Description:
        arguments = self.arguments()
        shown = {name: arguments[name] for name in ("prompt", "completions", "max_length")}
        return Description([self.tokens.tokenizer.name], shown)

    def traits(self, before: Traits) -> Traits:
        for path in self.encoder.completion_fields:
            before.require_path(path, self.verb)
        if self.encoder.prompt is not None:
            before.require_path(self.encoder.prompt, f"Unless it is given prompt=None, {self.verb}")
        return with_tokens(before, self.tokens, _INPUTS)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        lines = self.encoder.encode(span, counters)
        parts = self._truncate(span, lines)
        sequences = Sequences(parts, layout_of(parts=len(parts)))
        if self.max_length is not None:
            count_truncation(span, lines.by_row(np.add, lines.ids.lengths - sequences.lengths), counters)
        count_identical(span, parts[-1], lines.offsets, counters)
        made = sequences.laid_out()
        targets = count_by_row(made[LABELS].values != IGNORED_LABEL, made[LABELS].offsets)
        # Nothing predicts a sequence's first token, so an answer that is only that has no target either.
        is_untrained = lines.by_row(np.logical_or, (targets == 0) | (sequences.lengths < 2))
        count_rows("rows_without_target", is_untrained, _UNSCORED, span, counters)
        return span.with_columns({name: as_lists(lines.offsets, ids.to_arrow()) for name, ids in made.items()})

    def trace(self, before: Span, after: Span) -> Trace:
        lines = self.encoder.encode(before, Counters())
        _, prompts, answers = _parts(lines)
        _, kept_prompts, kept_answers = self._truncate(before, lines)
        # All lines of a row lose the same of its prompt, which is shown for the first alone.
        is_first = lines.by_line(lines.offsets[:-1]) == np.arange(len(prompts.lengths))
        kept_prompts = prompts.cut(np.where(is_first, kept_prompts.lengths, prompts.lengths), "left")
        fields = (self.encoder.prompt or "prompt", " or ".join(self.encoder.completion_fields))
        whole, kept = (prompts, answers), (kept_prompts, kept_answers)
        encoded = Encoded(INPUT_IDS, fields, self.max_length, lines.ids.lengths, whole, kept, lines.offsets)
        return Trace(before, self.encoder.fields, self.tokens.tokenizer, (encoded,))

    def _truncate(self, span: Span, lines: Lines) -> tuple[Part, Part, Part]:
        """A prompt loses its beginning, alike in all lines of its row, and an answer loses its end."""
        openings, prompts, answers = _parts(lines)
        lengths = lines.by_row(np.maximum, lines.ids.lengths)
        if self.max_length is None or not must_cut(span, lengths, "max_length", self.max_length, self.truncation):
            return openings, prompts, answers
        room = self.max_length - openings.lengths
        longest = lines.by_line(lengths - lines.prompt_lengths)
        # The part that is named gives way, unless it would be left with nothing. Then each may keep half of the room.
        if self.truncation == "prompt":
            share = prompt_share(prompts.lengths, longest, room)
        else:
            share = np.where(prompts.lengths < room, room, np.maximum(room - longest, room // 2))
        prompts = prompts.cut(np.minimum(prompts.lengths, share), "left")
        return openings, prompts, answers.cut(np.minimum(answers.lengths, room - prompts.lengths), "right")


class Seq2SeqCompletions(TokenizeCompletions):
    """Each line has the prompt as its ``input_ids`` and one completion as its ``labels``, encoded and cut apart."""

    is_seq2seq = True

    def __init__(self, encoder: CompletionEncoder, given: SimpleNamespace) -> None:
        super().__init__(encoder, given)
        if encoder.prompt is None:
            raise StreamdsError(f"For an encoder and decoder, {USER} needs the column of prompts. Pass prompt=.")
        self.tokens = replace(self.tokens, decoder_start_id=encoder.tokenizer.decoder_start_id)
        source, target = (
            encoder.tokenizer.layout(target=each) if given.add_special_tokens else layout_of() for each in (False, True)
        )
        opening, closing = ids_around(target)
        self.layouts = source, layout_of(opening, (closing or encoder.ending) if given.end_token else ())
        for layout in self.layouts:
            check_room("max_length", self.max_length, layout)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        with reporting_engine(self.encoder.tokenizer, counters):
            whole, kept, offsets = self._sequences(span)
        if self.max_length is not None:
            prompts, answers = (before.lengths - after.lengths for before, after in zip(whole, kept, strict=True))
            count_truncation(span, prompts[offsets[:-1]] + np.add.reduceat(answers, offsets[:-1]), counters)
        count_identical(span, kept[1].parts[0], offsets, counters)
        is_untrained = np.logical_or.reduceat(kept[1].lengths == 0, offsets[:-1])
        count_rows("rows_without_target", is_untrained, _UNSCORED, span, counters)
        made = (as_lists(offsets, each.laid_out()[INPUT_IDS].to_arrow()) for each in kept)
        return span.with_columns(dict(zip(_INPUTS, made, strict=True)))

    def trace(self, before: Span, after: Span) -> Trace:
        whole, kept, offsets = self._sequences(before)
        fields = (self.encoder.fields[0], " or ".join(self.encoder.completion_fields))
        encoded = tuple(
            Encoded(name, (field,), self.max_length, uncut.lengths, uncut.parts, cut.parts, offsets)
            for name, field, uncut, cut in zip(_INPUTS, fields, whole, kept, strict=True)
        )
        return Trace(before, self.encoder.fields, self.tokens.tokenizer, encoded)

    def _sequences(self, span: Span) -> tuple[list[Sequences], list[Sequences], np.ndarray]:
        """The lines' prompts and completions, the same after truncation, and where each row's lines begin."""
        tokenizer, limit = self.encoder.tokenizer, self.max_length
        examples = read_examples(span, self.encoder.prompt, self.encoder.completions, USER)
        if examples.prompts is None or examples.is_chat.any():
            where = span.locate(int(examples.is_chat.argmax()))
            raise StreamdsError(f"An encoder and decoder take texts, but {where} has a chat. Make it text with prompt.")
        rows = examples.rows
        prompts = Part.of(tokenizer.encode(as_texts(examples.prompts, span, np.arange(len(span))))).take(rows)
        answers = Part.of(tokenizer.for_targets().encode(as_texts(examples.completions, span, rows)))
        whole = [Sequences((prompts,), self.layouts[0]), Sequences((answers,), self.layouts[1])]
        lengths = np.maximum(whole[0].lengths, whole[1].lengths)
        if limit is None or not must_cut(span, lengths, "max_length", limit, self.truncation, examples.offsets):
            return whole, whole, examples.offsets
        kept = [whole[0].truncated(limit, "only_first", ["left"]), whole[1].truncated(limit, "only_first", ["right"])]
        return whole, kept, examples.offsets


def _parts(lines: Lines) -> tuple[Part, Part, Part]:
    """Each line's opening ids, which are never cut, the rest of its prompt, and its answer."""
    prompts, openings = lines.prompts, lines.by_line(lines.opening_lengths)
    return prompts.cut(openings, "right"), prompts.cut(prompts.lengths - openings, "left"), lines.answers
