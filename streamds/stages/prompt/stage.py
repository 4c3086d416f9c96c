"""``prompt``: new fields from templates or functions, one variant drawn per row and epoch."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from streamds.arguments import whole_number
from streamds.columns import arrays as cols
from streamds.columns.arrays import Column
from streamds.columns.span import Span
from streamds.errors import StreamdsError, suggest
from streamds.format.features import WHOLE_OR_FRACTION
from streamds.hashing import below, derive, scramble
from streamds.recipe.counters import ROWS_IN_PYTHON, Counters
from streamds.recipe.nodes import describe, revisions_of
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.trace import Description, Trace, shortened
from streamds.recipe.traits import Traits
from streamds.stages.calls import UserFunction
from streamds.stages.prompt.few_shot import EXAMPLES, SHOTS, ExampleSource, Row, Shots, as_written
from streamds.text.templates.arrow import render_columns
from streamds.text.templates.files import read_template
from streamds.text.templates.jinja import Template
from streamds.text.templates.promptsource import make_template


class Function(UserFunction):
    """A user's function in the place of a template."""

    def render(self, row: Row, key: int) -> object:
        return self.captured.function(dict(row))


# A field of ``str.format``, such as {text} or {score:.2f}, unless it is the argument of a command such as \boxed.
_SINGLE_BRACES = re.compile(r"(?<![{\\])(\\\w+)?\{(([^\W\d]\w*)(?:\.\w+|\[[\w'\"]+\])*)(?:[:!][^\s{}]+)?\}(?!\})")
# Likewise {} and {0}, unless they are attached to something, as in x^{2} or [a-z]{3}.
_POSITIONAL = re.compile(r"(?<![\w\\{}^\])])\{\d*(?:[:!][^\s{}]+)?\}(?!\})")

Field: TypeAlias = str | os.PathLike[str] | Callable[..., object]


class Prompt(RowStage):
    """Adds fields. Each has one maker (a template or a function), or one for each of the ``variants``."""

    verb = "prompt"
    traces = True

    def __init__(
        self, fields: Mapping[str, object], before: Traits, seed: int, examples: ExampleSource | None, shots: int | None
    ) -> None:
        if not fields:
            raise StreamdsError('prompt needs at least one field, as in prompt(input="Translate: {{ text }}").')
        lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple)}
        lengths = {name: len(value) for name, value in lists.items()}
        if len(set(lengths.values())) > 1 or 0 in lengths.values():
            raise StreamdsError(
                f"The lists given to prompt pair up, so they must be equally long and not empty, but have {lengths} "
                "items. A single template, not in a list, goes with every variant."
            )
        self.variants = max(lengths.values(), default=1)
        self.fields = {
            name: [_maker(name, item, before) for item in lists.get(name, [value])] for name, value in fields.items()
        }
        self.makes = tuple(self.fields)
        self.whole = {name for name, feature in before.features.items() if feature == WHOLE_OR_FRACTION}
        self.seed, self.draw = whole_number("seed", seed, None), before.draws
        self.examples, self.shots = examples, 0 if shots is None else whole_number("shots", shots)
        self.shows_data = () if examples is None else (examples.source.reader.fingerprint,)
        has_functions = any(isinstance(maker, Function) for maker in self._makers(self.fields))
        self.runs_user_code = has_functions or examples is not None  # The examples' own recipe may have some.
        self.releases_gil = not self.runs_user_code
        self.few_shot_fields = [name for name, makers in self.fields.items() if any(map(self._sees_examples, makers))]
        if examples is not None and not self.few_shot_fields:
            raise StreamdsError(
                "prompt was given examples, but no template shows them. "
                "Add a loop, as in {% for example in examples %}{{ example.text }}{% endfor %}."
            )

    def _makers(self, names: Iterable[str]) -> list[Template | Function]:
        return [maker for name in names for maker in self.fields[name]]

    def _sees_examples(self, maker: Template | Function) -> bool:
        return self.examples is not None and (isinstance(maker, Function) or EXAMPLES in maker.inputs.values())

    def arguments(self) -> dict[str, object]:
        fields = {
            name: [[maker.source, maker.label_names] if isinstance(maker, Template) else None for maker in makers]
            for name, makers in self.fields.items()
        }
        examples = self.examples and [describe(self.examples.whole or self.examples.node), list(self.shows_data)]
        return {"fields": fields, "seed": self.seed, "examples": examples, "shots": self.shots}

    @property
    def revision(self) -> int:
        if (examples := self.examples) is None:
            return 0
        return sum(revisions_of(examples.node)) + bool(examples.guards) + bool(examples.whole)

    def with_examples(self, examples: ExampleSource) -> "Prompt":
        changed = copy.copy(self)
        changed.examples = examples
        return changed

    def describe(self) -> Description:
        words = []
        for name, (first, *others) in self.fields.items():
            word = f"{name}={shortened(first.source) if isinstance(first, Template) else 'function'}"
            words.append(f"{word} (1 of {self.variants})" if others else word)
        return Description(words, {"seed": self.seed, "shots": self.shots})

    def trace(self, before: Span, after: Span) -> Trace:
        return Trace(after, tuple(self.fields))

    def type_of(self, name: str) -> str | None:
        if name not in self.fields:
            return None
        is_text = all(isinstance(maker, Template) and maker.has_one_text for maker in self.fields[name])
        return "string" if is_text and not self.runs_user_code else "computed"

    def traits(self, before: Traits) -> Traits:
        known = before.columns if self.examples is None else (*before.columns, EXAMPLES)
        templates = [maker for maker in self._makers(self.fields) if isinstance(maker, Template)]
        for maker in templates:
            for name in maker.required:
                if before.complete and name not in known:
                    raise StreamdsError(f"{maker} uses {name!r}, but there is no such column. {suggest(name, known)}")
        return replace(before.adding(self.fields), draws=before.draws + 1)

    def _to_make(self, wanted: Wanted) -> list[str]:
        """The fields that must be made to give ``wanted``."""
        if wanted is None:
            return list(self.fields)
        if not wanted.isdisjoint(self.few_shot_fields):  # They lose examples together, whichever of them are read.
            wanted = wanted.union(self.few_shot_fields)
        if not wanted.isdisjoint(self.fields):  # Which variant a row gets must not depend on what is read.
            wanted = wanted.union([name for name in self.fields if self._choosy([name])][:1])
        return [name for name in self.fields if name in wanted]

    def _choosy(self, names: list[str]) -> dict[int, Template]:
        """By variant, a template of these fields that passes over some rows, as some of PromptSource's do."""
        makers = (each for name in names for each in enumerate(self.fields[name]))
        return {variant: maker for variant, maker in makers if isinstance(maker, Template) and not maker.fits_every_row}

    def needs(self, wanted: Wanted) -> Wanted:
        read = self._reads(self._makers(self._to_make(wanted)))
        if wanted is None or read is None:
            return None
        return (wanted - self.fields.keys()) | read

    def _reads(self, makers: Sequence[Template | Function]) -> Wanted:
        """The columns that these makers look at. A function may look at any."""
        names: set[str] = set()
        for maker in makers:
            if isinstance(maker, Function):
                return None
            names.update(maker.inputs.values())
            if self.examples is not None and self._sees_examples(maker):
                names.update(self.examples.columns)  # To tell a copy of the row from another example.
        return frozenset(names)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        names = self._to_make(wanted)
        source = as_written(span.only(self._reads(self._makers(names))), self.whole)
        keys = span.random("prompt", self.seed, self.draw)
        variants = self._fitting(below(keys, self.variants), names, source, keys)
        if self.examples is None or not set(names) & set(self.few_shot_fields):
            return span.with_columns({name: self._field(name, source, variants, keys, counters) for name in names})

        rows = source.rows()
        draws = span.random("examples", self.seed, self.draw)
        examples = self.examples.draw(span, rows, draws, self.shots, self.whole)
        counters.count(
            "rows_with_fewer_shots",
            sum(len(drawn) < self.shots for drawn in examples),
            f"some prompts have fewer than {self.shots} examples, as there are no more besides the row itself.",
        )
        source = source.with_columns({EXAMPLES: cols.object_column(examples)})
        made = {name: self._field(name, source, variants, keys, counters) for name in names}
        fields = [self.fields[name] for name in self.few_shot_fields]
        makers = [[field[variant % len(field)] for field in fields] for variant in range(self.variants)]
        texts = zip(*(cols.to_values(made[name]) for name in self.few_shot_fields), strict=True)
        made[SHOTS] = cols.object_column(
            list(map(Shots, [makers[variant] for variant in variants], texts, rows, examples, keys.tolist()))
        )
        return span.with_columns(made)

    def _fitting(self, variants: np.ndarray, names: list[str], span: Span, keys: np.ndarray) -> np.ndarray:
        """A row that its variant passes over draws again, among those that fit it."""
        if not (choosy := self._choosy(names)):
            return variants
        rows, second_keys = np.flatnonzero(np.isin(variants, list(choosy))), scramble(keys, 1)

        def fits(variant: int, row: Row, index: int) -> bool:
            try:
                return variant not in choosy or choosy[variant].fits(row, int(keys[index]))
            except Exception as error:
                raise StreamdsError(f"{choosy[variant]} fails on {span.locate(index)}: {error}.") from error

        for index, row in zip(rows.tolist(), span.take(rows).rows(), strict=True):
            if fits(int(variants[index]), row, index):
                continue
            if others := [variant for variant in range(self.variants) if fits(variant, row, index)]:
                variants[index] = others[int(second_keys[index]) % len(others)]
            else:
                raise StreamdsError(f"No template of prompt fits {span.locate(index)}. Filter such rows out first.")
        return variants

    def _field(self, name: str, span: Span, variants: np.ndarray, keys: np.ndarray, counters: Counters) -> Column:
        """One field, each row made by its own variant."""
        makers = self.fields[name]
        if len(makers) == 1:
            return self._render(name, makers[0], span, keys, counters)
        parts = []
        for variant in np.unique(variants).tolist():
            rows = np.flatnonzero(variants == variant)
            own = span.only(self._reads([makers[variant]])).take(rows)
            parts.append(self._render(name, makers[variant], own, keys[rows], counters))
        places = np.empty(len(span), np.int64)
        places[np.argsort(variants, kind="stable")] = np.arange(len(span))
        return cols.concatenate(parts).take(places)

    def _render(
        self, name: str, maker: Template | Function, span: Span, keys: np.ndarray, counters: Counters
    ) -> Column:
        if isinstance(maker, Template) and (texts := render_columns(maker, span.columns, len(span))) is not None:
            return texts
        counters.count(ROWS_IN_PYTHON, len(span))
        if isinstance(maker, Function):
            seeds = scramble(derive("globals", name), keys)
            return cols.from_values(maker.run(span, seeds, lambda function: map(function, span.rows())))
        values, rows = list[object](), span.only(list(maker.inputs.values())).rows()
        try:
            values.extend(map(maker.render, rows, keys.tolist()))
        except Exception as error:
            raise StreamdsError(f"{maker} fails on {span.locate(len(values))}: {error}.") from error
        return cols.from_values(values)


def _refuse_single_braces(name: str, template: str, before: Traits) -> None:
    """Beside real Jinja, braces are taken for a slip only if they hold a column's name and follow no LaTeX command."""
    text = re.sub(r"\{%-?\s*raw.*?endraw\s*-?%\}|\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}", " ", template, flags=re.DOTALL)
    if "{{" not in template and (field := _POSITIONAL.search(text)):
        raise StreamdsError(
            f"{field[0]} in the template of {name!r} would be plain text. For a column, write its name, as in "
            f"{{{{ text }}}}. For the text, write {{% raw %}}{field[0]}{{% endraw %}}."
        )
    # With spaces inside, braces are common in code, so only a column's name counts there.
    text = re.sub(r"\{ *((\w+)[^\s{}]*) *\}", lambda at: f"{{{at[1]}}}" if at[2] in before.column_set else at[0], text)
    for command, path, column in _SINGLE_BRACES.findall(text):
        is_column = column in before.column_set
        if (is_column and not command) if "{{" in template else (is_column or not command):
            raise StreamdsError(
                f"{{{path}}} in the template of {name!r} would be plain text. For the column, write {{{{ {path} }}}}. "
                f"For the text, write {{% raw %}}{{{path}}}{{% endraw %}}."
            )


def _maker(name: str, value: object, before: Traits) -> Template | Function:
    if isinstance(value, os.PathLike):
        value = read_template(value)
    if isinstance(value, str):
        _refuse_single_braces(name, value, before)
        return make_template(value, before.columns, before.label_names)
    if callable(value):
        return Function("prompt", value)
    raise StreamdsError(
        f"The field {name!r} of prompt must be a template, a pathlib.Path to one, a function of a row, "
        f"or a list of these, not {value!r}."
    )
