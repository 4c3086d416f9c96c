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
from streamds.recipe.style import INPUT_IDS, LABELS, Side
from streamds.recipe.trace import Description, Encoded, Trace
from streamds.recipe.traits import IGNORED_LABEL, Tokens, Traits
from streamds.stages.styles.completions import Completions
from streamds.stages.tokenize.completion_encoder import (
    USER,
    CompletionEncoder,
    Lines,
    count_identical,
    count_rows,
    count_truncation,
)
from streamds.stages.tokenize.options import chat_encoder
from streamds.stages.tokenize.sequences import Sequences, count_by_row, ids_around
from streamds.stages.tokenize.stage import too_long_error
from streamds.text import Slot, load_tokenizer

_INPUTS = (INPUT_IDS, LABELS)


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
    opening, ending = ids_around(loaded.layout()) if given.add_special_tokens else ([], [])
    if loaded.eos_id is not None and loaded.eos_id not in ending:
        ending.append(loaded.eos_id)
    if given.end_token and not ending:
        raise StreamdsError(
            f"The tokenizer {loaded.name!r} has no end token, so a model could not learn to stop. Pass a transformers "
            "tokenizer with eos_token set, or end_token=False."
        )
    chat = {name: getattr(given, name) for name in ("tools", "system", "chat_template", "chat_options")}
    return CompletionEncoder(
        loaded,
        prompt,
        completions if isinstance(completions, str) else tuple(completions),
        tuple(opening),
        tuple(ending) if given.end_token else (),
        partial(chat_encoder, loaded, train_on="all", **chat),
        has_template=bool(loaded.chat_template or given.chat_template),
    )


class TokenizeCompletions(RowStage):
    """Gives each row ``input_ids`` and ``labels`` that hold a list for each of its completions."""

    verb = USER
    traces = True
    makes = _INPUTS

    def __init__(self, before: Traits, given: SimpleNamespace) -> None:
        """``Stream.tokenize_completions`` describes the arguments."""
        self.encoder = encoder = _encoder(before, given)
        least = len(encoder.opening) + 2
        self.max_length = None if given.max_length is None else whole_number("max_length", given.max_length, least)
        self.truncation = one_of("truncation", given.truncation, ("prompt", "completions", "error"))
        style = Completions.of(None if isinstance(given.completions, str) else len(given.completions))
        side: Side = getattr(given.tokenizer, "padding_side", "right")
        self.tokens = Tokens(encoder.tokenizer, side, style, _INPUTS, has_targets=True)

    def arguments(self) -> dict[str, object]:
        return {**self.encoder.arguments(), "max_length": self.max_length, "truncation": self.truncation}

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
        cells = before.tokens.cells if before.tokens else ()
        tokens = replace(self.tokens, inputs=(*_INPUTS, *(each.column for each in cells)), cells=cells)
        return replace(before.adding(_INPUTS), tokens=tokens)

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else (wanted - set(_INPUTS)) | self.encoder.columns

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        lines = self.encoder.encode(span, counters)
        parts = self._truncate(span, lines)
        sequences = Sequences(parts, tuple(Slot(number, None, 0) for number in range(len(parts))))
        if self.max_length is not None:
            count_truncation(span, lines.by_row(np.add, lines.ids.lengths - sequences.lengths), counters)
        count_identical(span, parts[-1], lines.offsets, counters)
        made = sequences.laid_out()
        targets = count_by_row(made[LABELS].values != IGNORED_LABEL, made[LABELS].offsets)
        # Nothing predicts a sequence's first token, so an answer that is only that has no target either.
        is_untrained = lines.by_row(np.logical_or, (targets == 0) | (sequences.lengths < 2))
        problem = "has a completion with no token to score. Such rows are kept"
        count_rows("rows_without_target", is_untrained, problem, span, counters)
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
        if self.max_length is None or lengths.max() <= self.max_length:
            return openings, prompts, answers
        if self.truncation == "error":
            row = int(np.argmax(lengths > self.max_length))
            raise too_long_error(span, row, lengths[row], "max_length", self.max_length)
        room = self.max_length - openings.lengths
        beside_answers = room - lines.by_line(lengths - lines.prompt_lengths)
        # The part that is named gives way, unless it would be left with nothing. Then each may keep half of the room.
        if self.truncation == "prompt":
            share = np.where(beside_answers > 0, beside_answers, room // 2)
        else:
            share = np.where(prompts.lengths < room, room, np.maximum(beside_answers, room // 2))
        prompts = prompts.cut(np.minimum(prompts.lengths, share), "left")
        return openings, prompts, answers.cut(np.minimum(answers.lengths, room - prompts.lengths), "right")


def _parts(lines: Lines) -> tuple[Part, Part, Part]:
    """Each line's opening ids, which are never cut, the rest of its prompt, and its answer."""
    prompts, openings = lines.prompts, lines.by_line(lines.opening_lengths)
    return prompts.cut(openings, "right"), prompts.cut(prompts.lengths - openings, "left"), lines.answers
