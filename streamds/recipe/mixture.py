"""A mixture's arguments, what is known of its rows, and the column that names each row's task."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from streamds.columns import arrays as cols
from streamds.columns.span import Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.traits import Tokens, Traits

TASK = "task"

Weights = tuple[float, ...]


@dataclass(frozen=True)
class Mixture:
    names: tuple[str, ...]
    weights: Weights | None
    temperature: float | None
    caps: tuple[int | None, ...]
    by: str
    until: str
    schedule: tuple[tuple[int, Weights], ...]  # Later weights, by the global batch at which they begin.

    def arguments(self) -> dict[str, Any]:
        def named(values: tuple[Any, ...]) -> dict[str, Any]:
            return {name: value for name, value in zip(self.names, values, strict=True) if value is not None}

        given = {
            "tasks": list(self.names),
            "weights": self.weights and named(self.weights),
            "temperature": self.temperature,
            "cap": named(self.caps),
            "schedule": {str(batch): named(weights) for batch, weights in self.schedule},
            "by": self.by,
            "until": self.until,
        }
        return {name: value for name, value in given.items() if value}


def mixed_traits(parts: Mapping[str, Traits]) -> Traits:
    every = list(parts.values())
    if len({traits.packed for traits in every}) > 1:
        packed = next(name for name, traits in parts.items() if traits.packed)
        raise StreamdsError(f"Task {packed!r} is packed and another is not. Pack them all, or put pack after mix.")
    columns = tuple(dict.fromkeys(name for traits in every for name in traits.columns))
    label_names = {}
    for name in columns:
        first, *others = (traits.label_names.get(name) for traits in every if name in traits.columns)
        if first is not None and all(other == first for other in others):
            label_names[name] = first
    return Traits(
        tuple(dict.fromkeys((*columns, TASK))),
        complete=all(traits.complete for traits in every),
        label_names=label_names,
        tokens=_mixed_tokens({name: traits.tokens for name, traits in parts.items()}),
        packed=any(traits.packed for traits in every),
        draws=max(traits.draws for traits in every),
        holdouts=max(traits.holdouts for traits in every),
    )


def _mixed_tokens(parts: Mapping[str, Tokens | None]) -> Tokens | None:
    tokenized = {name: tokens for name, tokens in parts.items() if tokens is not None}
    if len(tokenized) < len(parts):
        return None
    (first_name, mixed), *others = tokenized.items()
    for name, tokens in others:
        if tokens.tokenizer.fingerprint != mixed.tokenizer.fingerprint:
            raise StreamdsError(f"Tasks {first_name!r} and {name!r} have different tokenizers. Use one for both.")
        if (tokens.style == "seq2seq") != (mixed.style == "seq2seq"):
            raise StreamdsError(f'Only one of tasks {first_name!r} and {name!r} has style="seq2seq". Give it to both.')
        if mixed.has_targets and tokens.has_targets and tokens.decoder_start_id != mixed.decoder_start_id:
            raise StreamdsError(
                f"Task {name!r} starts its decoder with {tokens.decoder_start_id}, and another with "
                f"{mixed.decoder_start_id}. Give all one decoder_start_id, or False to leave it to the model."
            )
        mixed = replace(
            mixed,
            inputs=tuple(dict.fromkeys(mixed.inputs + tokens.inputs)),
            style=mixed.style or tokens.style,
            has_targets=mixed.has_targets or tokens.has_targets,
            decoder_start_id=(mixed if mixed.has_targets else tokens).decoder_start_id,
            cells=mixed.cells + tuple(each for each in tokens.cells if each.column not in mixed.inputs),
            partial=mixed.partial | tokens.partial | set(mixed.inputs) ^ set(tokens.inputs),
        )
    return mixed


def task_taken(name: str) -> StreamdsError:
    return StreamdsError(
        f"Task {name!r} already has a column {TASK!r}, which mix needs for the task's name. "
        f"Rename or drop it first, as in rename({TASK}='kind')."
    )


@dataclass(frozen=True)
class NameTask(RowStage):
    name: str
    nested: bool  # The rows come from a mixture, whose names go after this one.
    verb = "mix"
    is_light = True

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        inner = span.columns.get(TASK)
        if inner is not None and not self.nested:
            raise task_taken(self.name)
        if wanted is not None and TASK not in wanted:
            return span
        if inner is None:
            return span.with_columns({TASK: pa.repeat(self.name, len(span))})
        return span.with_columns({TASK: pa.array([f"{self.name}/{task}" for task in cols.to_values(inner)])})
