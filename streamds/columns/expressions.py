"""Arrow expressions as tests of rows: what one is made of, and which rows pass it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_hexdigest

from streamds.columns.values import record_batch
from streamds.errors import StreamdsError

_KEYS = "call|end|literal|options|field_ref|nested_field_ref"
_TOKEN = re.compile(rf"\n({_KEYS}): '(.*?)'(?=\n(?:{_KEYS}): '|\Z)", re.DOTALL)
_LONGEST_SPELLED = 200  # A longer value, such as a list of ids, is spelled as its hash.
# NaN and null fail a comparison, and "and" and "or" cannot turn that into a pass.
_COMPARISONS = {"equal", "less", "less_equal", "greater", "greater_equal"}
_JOINS = {"and", "and_kleene", "or", "or_kleene"}
_LARGE_SET = 1000  # Arrow builds the hash table of an ``isin`` again for every call, so larger ones are kept here.
_STAND_INS = (pa.string(), pa.float64(), pa.bool_(), pa.list_(pa.string()))


class Condition:
    """An expression that is true, false or null for each row. Null counts as false.

    >>> condition = Condition((pc.field("score") >= 3) & (pc.field("meta", "lang") == "en"))
    >>> condition.columns, condition.spelled
    (('score', 'meta'), "and_kleene(greater_equal(field('score'), 3), equal(field('meta', 'lang'), 'en'))")
    """

    def __init__(self, expression: pc.Expression) -> None:
        self.expression = expression
        try:
            # Arrow tells an expression's parts only in its pickle: an IPC file whose metadata lists them in prefix
            # order, and whose columns are the constants. Keys repeat there, so the metadata cannot be had as a dict.
            pickled = pa.ipc.open_file(expression.__reduce__()[1][0])
        except pa.ArrowException as error:
            raise StreamdsError(f"filter cannot use {expression}: {error}. Name each column by text.") from None
        listed = pickled.schema.to_string(truncate_metadata=False, element_size_limit=1 << 30)  # type: ignore[call-arg]
        self._constants = pickled.get_batch(0).columns
        self.fields: list[list[str]] = []  # Each is a column's name, and the keys that lead on from it.
        self.computed_with: set[str] = set()  # The columns that are not merely compared, so NaN or null may pass.
        # Unlike Arrow's own text, this leaves nothing out. It goes into states, so it never changes.
        tokens = _TOKEN.findall(listed)
        (self.spelled,) = self._spell(iter(tokens))
        self.sets: dict[str, _LargeSet] = {}
        self.without_sets = self._without_large_sets(tokens)
        self.columns = tuple(dict.fromkeys(path[0] for path in self.fields))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.expression,)

    def test(self, columns: Mapping[str, pa.Array], rows: int) -> pa.Array:
        """True, false or null for each row. Raises ``ArrowException`` if the columns' types do not suit."""
        try:
            return self._evaluate(columns, rows)
        except pa.ArrowException:
            # Where some rows of JSON hold only nulls, or all lack a key, there is no type for a function to work on.
            for kind in _STAND_INS:
                typed = dict(columns)
                for name, *keys in self.fields:
                    typed[name] = _with_typed_nulls(typed[name], keys, kind)
                with suppress(pa.ArrowException):
                    return self._evaluate(typed, rows)
            raise

    def _evaluate(self, columns: Mapping[str, pa.Array], rows: int) -> pa.Array:
        for name, members in self.sets.items():
            columns = {**columns, name: members.hold(_values_of(members.argument, columns, rows))}
        passed = _values_of(self.without_sets, columns, rows)
        if passed.type not in (pa.bool_(), pa.null()):
            raise pa.ArrowTypeError(f"it gives {passed.type}, not true or false")
        return passed.cast(pa.bool_())

    def _without_large_sets(self, tokens: list[tuple[str, str]]) -> pc.Expression:
        """The expression with a column in place of each large ``isin``. ``sets`` makes these columns, in order."""

        def built(tokens: list[tuple[str, str]]) -> pc.Expression:
            batch = pa.record_batch(self._constants, [""] * len(self._constants))
            schema, sink = batch.schema.with_metadata(pa.KeyValueMetadata(tokens)), pa.BufferOutputStream()  # type: ignore[arg-type]
            with pa.ipc.new_file(sink, schema) as writer:
                writer.write(batch)
            return pc.Expression._deserialize(sink.getvalue())  # type: ignore[attr-defined]

        kept: list[tuple[str, str]] = []
        starts = []  # In ``kept``, of the calls that have not ended.
        for token in tokens:
            starts += [len(kept)] * (token[0] == "call")
            start = starts.pop() if token[0] == "end" else 0
            options = self._constants[int(kept[-1][1])][0] if token == ("end", "is_in") else None
            if options is not None and len(members := options["value_set"].values) > _LARGE_SET:
                name, skips_nulls = f"__streamds_set_{len(self.sets)}", bool(options["null_matching_behavior"].as_py())
                self.sets[name] = _LargeSet(built(kept[start + 1 : -1]), members, skips_nulls)
                kept[start:] = [("field_ref", name)]
            else:
                kept.append(token)
        return built(kept) if self.sets else self.expression

    def _spell(
        self, tokens: Iterator[tuple[str, str]], is_joined: bool = True, is_compared: bool = True
    ) -> Iterator[str]:
        """The terms up to the end of the enclosing call.

        ``is_joined`` says that only "and" and "or" enclose them. ``is_compared`` also allows one comparison.
        """
        for key, value in tokens:
            if key == "end":
                return
            if key == "call":
                # Any other function may turn a failed test into a pass, as ``(x > 3) == False`` does.
                terms = self._spell(
                    tokens, is_joined and value in _JOINS, is_joined and value in (_JOINS | _COMPARISONS)
                )
                yield f"{value}({', '.join(terms)})"
            elif key in ("literal", "options"):
                constant = self._constants[int(value)][0].as_py()
                if key == "options":
                    values = (each for name, each in constant.items() if each and name != "_type_name")
                # The names of options are private to pyarrow, and a later version may add more.
                text = ", ".join(sorted(map(repr, values))) if key == "options" else repr(constant)
                yield text if len(text) <= _LONGEST_SPELLED else f"#{xxh3_64_hexdigest(text.encode())}"
            else:
                path = [value] if key == "field_ref" else [next(tokens)[1] for _ in range(int(value))]
                self.fields.append(path)
                self.computed_with.update(() if is_compared else path[:1])
                yield f"field({', '.join(map(repr, path))})"


class _LargeSet:
    """Python finds the few members that may equal some values, and Arrow decides by its own rules."""

    def __init__(self, argument: pc.Expression, members: pa.Array, skips_nulls: bool) -> None:
        self.argument, self._members, self._skips_nulls = argument, members, skips_nulls
        self._places: dict[pa.DataType, tuple[dict[object, int], list[int]]] = {}

    def hold(self, values: pa.Array) -> pa.Array:
        if values.type not in self._places:
            members = self._members
            with suppress(pa.ArrowException):  # Arrow too compares in the values' type, if the members fit it.
                members = members.cast(values.type)
            listed = members.to_pylist()
            # Python does not tell 0.0 from -0.0, and never finds NaN, so these are always handed on.
            unsure = [place for place, member in enumerate(listed) if member == 0 or member != member]
            self._places[values.type] = {member: place for place, member in enumerate(listed)}, unsure
        places, unsure = self._places[values.type]
        found = [places[value] for value in values.unique().to_pylist() if value in places]
        return pc.is_in(values, self._members.take(pa.array(found + unsure, pa.int64())), skip_nulls=self._skips_nulls)


def _values_of(expression: pc.Expression, columns: Mapping[str, pa.Array], rows: int) -> pa.Array:
    from pyarrow import acero

    table = pa.Table.from_batches([record_batch(columns, rows)])
    source = acero.Declaration("table_source", acero.TableSourceNodeOptions(table))
    projected = acero.Declaration("project", acero.ProjectNodeOptions([expression]), [source])
    return projected.to_table(use_threads=False).column(0).combine_chunks()


def _with_typed_nulls(array: pa.Array, keys: Sequence[str], kind: pa.DataType) -> pa.Array:
    """The array with nulls of type ``kind`` at the end of ``keys``, if it has no such field or only nulls there."""
    is_untyped = pa.types.is_null(array.type)
    if not keys:
        return array.cast(kind) if is_untyped else array
    if not is_untyped and not isinstance(array, pa.StructArray):
        return array
    fields = dict(zip(array.type.names, array.flatten(), strict=True)) if isinstance(array, pa.StructArray) else {}
    fields[keys[0]] = _with_typed_nulls(fields.get(keys[0], pa.nulls(len(array))), keys[1:], kind)
    return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=array.is_null())
