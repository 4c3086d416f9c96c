"""``batch``: the stage that decides what a batch holds, and puts it together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise, product, repeat
from typing import Any, TypeVar

import numpy as np

from streamds.columns import paths
from streamds.columns.arrays import ABSENT, Column, is_list, object_column, to_values
from streamds.columns.media import refuse_left_out, watched
from streamds.columns.paths import columns_of
from streamds.columns.span import Span
from streamds.errors import StreamdsError, notice, suggest
from streamds.recipe.counters import Counters
from streamds.recipe.mixture import TASK, require_one_numbering
from streamds.recipe.stage import BatchStage, RowStage, Wanted
from streamds.recipe.style import (
    ATTENTION_MASK,
    DECODER_INPUT_IDS,
    END_POSITIONS,
    INPUT_IDS,
    LABELS,
    LOSS_MASKS,
    POSITION_IDS,
    START_POSITIONS,
    TOKEN_TYPE_IDS,
    USE_CACHE,
)
from streamds.recipe.traits import Traits
from streamds.stages.batch.batch import Batch, set_origins
from streamds.stages.batch.grouping import Grouping
from streamds.stages.batch.model_inputs import Made, ModelInputs, TokenShape
from streamds.stages.batch.padding import Padding
from streamds.stages.batch.stacking import Stacker
from streamds.stages.batch.tables import Tables
from streamds.stages.calls import UserFunction
from streamds.stages.ids import is_present, may_gain
from streamds.stages.media.late import JoinArrays, MakeArrays
from streamds.stages.pack.stage import PACKED
from streamds.stages.provenance import Origins
from streamds.stages.reshape import ADDED

_Option = TypeVar("_Option")

_MODEL_INPUTS = (INPUT_IDS, ATTENTION_MASK, LABELS, DECODER_INPUT_IDS)
_TEXT_LABELS = (
    "the labels are text, so batches hold them as a list, which no loss takes. Number the classes with "
    'convert(..., labels=["label"]) or map, or train on their text with tokenize(target=).'
)


class Batcher(BatchStage):
    """``Grouping`` picks each batch's rows. ``ModelInputs``, ``Tables`` and ``Stacker`` make its columns."""

    verb = "batch"

    def __init__(
        self,
        before: Traits,
        grouping: Grouping,
        padding: Padding,
        keep: tuple[str, ...] | None,
        drop: tuple[str, ...],
        table: tuple[str, ...],
        collate: Callable[[list[dict[str, Any]]], object] | None,
    ) -> None:
        self.grouping, self.padding, self.keep, self.table, self.collate = grouping, padding, keep, table, collate
        self.drop, self._function = drop, None if collate is None else UserFunction("collate", collate)
        self.size = grouping.size if grouping.has_one_size else None
        self.drop_last = grouping.drop_last and grouping.has_one_size
        self.group_rows = grouping.window
        self.tokens, self._columns = before.tokens, before.columns
        self._kept = (*(before.tokens.kept if before.tokens else ()), *(keep or ()))
        self._watched, self.late = watched(before.features).difference(drop), before.late
        self._late_outputs: set[str] = set()
        if isinstance(before.late, MakeArrays):
            self.late = late = JoinArrays(before.late.processor) if collate is None else before.late
            self._late_outputs = late.outputs

        before.require(keep or (), "keep")
        for path in (*table, *grouping.paths):
            before.require_path(path, self.verb)
        self._labels = () if LABELS in drop else tuple(name for name in self._label_column(before) if name not in drop)
        if grouping.group_by != TASK:
            tokens = before.tokens
            classes = (*self._labels, *tokens.word_labels) if tokens else sorted({LABELS, "label"} - set(drop))
            require_one_numbering(before, classes, tokens is None or TASK in self._kept)
        # What a function may have added, to be used in place of what ``batch`` would make.
        self._overrides = {name for name in (LABELS, ATTENTION_MASK) if may_gain(before, name)}
        is_causal = self.tokens is not None and self.tokens.style.predicts_next_token and collate is None
        self._masks = {name for name in LOSS_MASKS if is_causal and may_gain(before, name) and name not in self._kept}
        # Labels that were there before ``tokenize`` cannot be one for each of its tokens.
        self._has_classes = bool(self._labels) and before.complete
        if self._labels:  # A user may call the column by either of its names.
            self.padding = padding = replace(
                padding, pad_values=_for_labels(padding.pad_values), dtypes=_for_labels(padding.dtypes)
            )
        may_have_ids = INPUT_IDS in before.columns or not before.complete
        if keep is not None and before.tokens is None and (collate is None or not may_have_ids):
            notice("keep= has no effect without tokenize: batch keeps every column. To leave some out, use select.")
        if collate is None:
            self._tables = Tables(before.tokens, table, padding)
            self._model = self._model_inputs(before)
            if before.complete:
                self._check_names(before)
        else:
            before.require(drop, "drop")

    def _label_column(self, before: Traits) -> tuple[str, ...]:
        """The columns that may be a tokenized row's ``labels``; the first that it has is."""
        tokens = before.tokens
        if tokens is None or tokens.style.predicts_next_token or LABELS in set(tokens.inputs) - tokens.partial:
            return ()
        return (LABELS, "label")

    def _model_inputs(self, before: Traits) -> ModelInputs | None:
        tokens = before.tokens
        if tokens is None:
            # Ids that were stored or come from a function. Whether rows have them shows only when they are read.
            columns = tuple(name for name in before.columns if name in PACKED) if before.packed else (INPUT_IDS,)
            return ModelInputs(None, columns, before.packed, self.padding)
        columns = tuple(name for name in tokens.inputs if name not in {each.column for each in tokens.cells})
        if tokens.style.predicts_next_token and LABELS in self._overrides:
            columns += (LABELS,)
        return ModelInputs(tokens, columns, before.packed, self.padding) if INPUT_IDS in columns else None

    def _check_names(self, before: Traits) -> None:
        known = list(dict.fromkeys([*before.columns, *_MODEL_INPUTS, USE_CACHE, *self._tables.outputs]))
        known += sorted(before.late.outputs) if isinstance(before.late, MakeArrays) else []
        padding = self.padding
        options = {"pad_values": padding.pad_values, "dtypes": padding.dtypes, "length": padding.length}
        for option, names in {**options, "drop": self.drop}.items():
            for name in names if isinstance(names, Mapping | tuple) else ():
                if not set(columns_of(name)) & set(known):
                    raise StreamdsError(f"{option} names {name!r}, but there is no such column. {suggest(name, known)}")
                if option == "drop" and name not in known:
                    raise StreamdsError(f"drop takes whole columns, but {name!r} is only a part of one.")

    def arguments(self) -> dict[str, object]:
        return {
            **self.grouping.arguments(),
            **self.padding.arguments(),
            "keep": None if self.keep is None else list(self.keep),
            "table": list(self.table),
            "collate": self.collate is not None,
            "drop": list(self.drop),
        }

    @property
    def _shown(self) -> frozenset[str] | None:
        """The columns that go into a batch, or to ``collate``. None is all."""
        if self.tokens is None or (self.collate is not None and self.keep is None):
            return None
        inputs = [*self.tokens.inputs, *self._labels, *self._overrides, *self._masks]
        return frozenset([*inputs, *self._kept, *self._late_outputs])

    def needs(self, wanted: Wanted) -> Wanted:
        return None if self._shown is None else self._used | self._watched

    @property
    def _used(self) -> frozenset[str]:
        return self.keys.union(self._shown or (), *map(columns_of, self.table))

    @property
    def model_outputs(self) -> set[str]:
        """The outputs that have a value for each token of a model's input or target."""
        return set() if self.collate is not None or self._model is None else self._model.outputs

    def fixed_rows(self, name: str) -> int | None:
        """The size of an output's first axis, if the recipe makes it the same in all batches."""
        if not self.drop_last or self.collate is not None or name.startswith("cu_seq_lens"):
            return None
        return self.size if self.tokens is None or self.tokens.style.has_one_line else None

    def fixed_sizes(self, name: str) -> tuple[int | None, ...]:
        """The sizes that the recipe sets for an output's axes after the first, as far as it sets any."""
        if self.collate is not None:
            return ()
        if name in self._tables.outputs:
            return self._tables.fixed_sizes(name)
        if self._model is not None and name in self._model.outputs:
            return (self._model.fixed_size(name),)
        return (self.padding.own_length(name),)

    @property
    def keys(self) -> frozenset[str]:
        return frozenset(name for path in self.grouping.paths for name in columns_of(path))

    def can_precede(self, stage: RowStage, before: Traits) -> bool:
        # A function might change a key. That could cost buckets some padding, but would make other groups wrong.
        is_harmless = stage.runs_user_code and self.grouping.has_one_size
        names = [paths.split(path, before.columns)[0] for path in self.grouping.paths]
        return all(name in before.columns and (is_harmless or stage.origin_of(name) == name) for name in names)

    def arrange(self, span: Span, counters: Counters) -> tuple[Span, np.ndarray]:
        return self.grouping.arrange(span, self.padding, counters)

    def assemble(self, span: Span, bounds: np.ndarray, counters: Counters) -> Sequence[object]:
        if len(bounds) < 2:
            return []
        span, bounds = span.slice(int(bounds[0]), int(bounds[-1])), bounds - bounds[0]
        if self._shown is not None:
            advice = "Give tokenize the model's processor, or pass keep=[{name!r}]."
            refuse_left_out(span.without(self.drop), self._watched, self._used, self.verb, advice)
        span = self._point_out_left_columns(span, counters)
        if self._function is not None:
            return self._function.run(span, span.random("collate"), partial(self._collated, span, bounds), bounds)
        if len(bounds) > 2 and not self._is_uniform(span, bounds):
            parts = (span.slice(start, stop) for start, stop in pairwise(bounds.tolist()))
            return [self.assemble(part, np.array([0, len(part)]), counters)[0] for part in parts]
        # A column that none of the rows have is there only because other rows of the span had it.
        span = span.without([name for name, column in span.columns.items() if not is_present(column).any()])
        made, shape = self._make(span, bounds, counters)
        values = zip(*made.values(), strict=True) if made else [()] * (len(bounds) - 1)
        batches = list(map(Batch, map(zip, repeat(list(made)), values)))
        if self._model is not None and POSITION_IDS in made and (ATTENTION_MASK in made or not self._model.makes_mask):
            for batch in batches:
                self._model.keep_apart(batch, span)
        if isinstance(self.late, JoinArrays) and INPUT_IDS in made:
            for batch, inputs in zip(batches, self.late.inputs(span, bounds, made[INPUT_IDS]), strict=True):
                for name, value in inputs.items():
                    batch[name] = self.padding.cast(name, value) if isinstance(value, np.ndarray) else value
        for batch, name in product(batches, (*self.drop, *self._masks)):
            batch.pop(name, None)
        extents = shape and shape.extents(self.padding.side == "left")
        if shape is not None and shape.lines is not span:
            set_origins(batches, Origins.of(shape.lines, extents), shape.bounds, "_lines")
            extents = None
        set_origins(batches, Origins.of(span, extents), bounds)
        return batches

    def _point_out_left_columns(self, span: Span, counters: Counters) -> Span:
        """Give a notice for each column that a function added after ``tokenize`` in vain, and remove their notes."""
        notes = [name for name in span.columns if name.startswith(ADDED)]
        if not notes:
            return span
        used = None if self._shown is None else self._used
        for name in (note.removeprefix(ADDED) for note in notes):
            if used is not None and name not in used and name not in self.drop:
                counters.notices[f"left out {name}"] = (
                    f"A function added {name!r} after tokenize, but batch keeps only the model's inputs. To have it, "
                    f"pass keep=[{name!r}]; if it is not needed, drop it."
                )
        return span.without(notes)

    def _is_uniform(self, span: Span, bounds: np.ndarray) -> bool:
        """Whether all batches have the same columns, as those of a mixture may not."""
        if self.tokens is None and isinstance(span.columns.get(INPUT_IDS), np.ndarray) and not _has_ids(span):
            return False  # Some batches may have ids in every row, and those get a mask.
        columns = span.only(self._shown).columns.values()
        found = (np.logical_or.reduceat(is_present(c), bounds[:-1]) for c in columns if isinstance(c, np.ndarray))
        return all(by_batch.all() or not by_batch.any() for by_batch in found)

    def _collated(self, span: Span, bounds: np.ndarray, collate: Callable[..., object]) -> Iterator[object]:
        shown = self._shown
        if shown is None and self.keep is not None and INPUT_IDS in span.columns:  # The ids are not from ``tokenize``.
            shown = frozenset([*_MODEL_INPUTS, TOKEN_TYPE_IDS, "label", *PACKED, *self.keep])
        rows = span.only(shown).without(self.drop).rows()
        return map(collate, (rows[start:stop] for start, stop in pairwise(bounds.tolist())))

    def _make(self, span: Span, bounds: np.ndarray, counters: Counters) -> tuple[Made, TokenShape | None]:
        made: Made = {}
        padded = None
        if self._model is not None and (self.tokens is not None or _has_ids(span)):
            made, padded = self._model.make(span, bounds, counters)
        shape = padded if padded is not None and padded.lines is span else None
        if self.table or self._tables.cells:
            made |= self._tables.make(span, bounds, counters)
        stacker = Stacker(self.padding, span, bounds, shape, counters, self._has_classes)
        for name, column in self._others(span, made).items():
            made[name] = stacker.stack(name, column)
        if shape is not None and self.tokens is not None and self.padding.side == "left":
            # Padding on the left moves the tokens that an answer's positions point at.
            shifts = np.split(shape.extents(left=True)[:, 0], bounds[1:-1])
            for name in {START_POSITIONS, END_POSITIONS}.intersection(self.tokens.kept, made):
                made[name] = [np.asarray(each) + shift for each, shift in zip(made[name], shifts, strict=True)]
        if self._model is not None:
            self._model.mask_labels(made, span)
        if self._labels and any(map(_holds_text, made.get(LABELS, ()))):
            counters.notices.setdefault("text labels", _TEXT_LABELS)
        return made, padded

    def _others(self, span: Span, made: Made) -> dict[str, Column]:
        """The columns that are stacked as they are, by the names they get."""
        keep, missing = self._kept, np.full(len(span), ABSENT, object)
        if self.tokens is None:
            used = {name for path in self.table for name in columns_of(path)}
            used |= set(self._model.columns) if self._model and INPUT_IDS in made else set()
            filled = [name for name in self.padding.pad_values if name in self._columns]
            names = [name for name in (*span.visible, *filled) if name not in used]
        else:
            names = [name for name in (self._overrides - {LABELS}) | self._masks if name in span.columns]
        # The rows' own mask replaces the one made from their lengths.
        names = [
            name for name in (*names, *keep) if name not in made or name in (span.columns.keys() & {ATTENTION_MASK})
        ]
        known = {*span.columns, *self._columns, *self.padding.pad_values}
        for name in (*(name for name in keep if name not in made), *self.table):
            if known.isdisjoint(columns_of(name) if name in self.table else [name]):
                span.column(name, "table" if name in self.table else "keep")  # Raises, and lists the columns.
        others = {name: span.columns.get(name, missing) for name in names if name not in self.drop}
        labels = [span.columns[name] for name in self._labels if name in span.columns]
        if LABELS not in made and (labels or (self._labels and LABELS in self.padding.pad_values)):
            others = {LABELS: reduce(_first_present, labels) if labels else missing, **others}
        return others


def _first_present(first: Column, second: Column) -> Column:
    present = is_present(first)
    return first if present.all() else np.where(present, first, object_column(to_values(second)))


def _holds_text(values: object) -> bool:
    return isinstance(values, list) and any(isinstance(value, str) for value in values)


def _for_labels(options: Mapping[str, _Option]) -> Mapping[str, _Option]:
    return {LABELS: options["label"], **options} if "label" in options else options


def _has_ids(span: Span) -> bool:
    """Whether ``input_ids`` is a sequence in each row. A function may have made it, say, one for each choice."""
    column = span.columns.get(INPUT_IDS)
    if isinstance(column, np.ndarray):
        return not any(value is ABSENT or _is_nested(value) for value in column)
    return column is not None and is_list(column.type) and not is_list(column.type.value_type)


def _is_nested(value: object) -> bool:
    return getattr(value, "ndim", 1) != 1 or (isinstance(value, list) and bool(value) and isinstance(value[0], list))
