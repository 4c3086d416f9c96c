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
# Parquet's statistics leave NaN out. It fails a comparison, and "and" and "or" cannot turn that into a pass.
_COMPARISONS = {"equal", "less", "less_equal", "greater", "greater_equal"}
_JOINS = {"and", "and_kleene", "or", "or_kleene"}
# These can be true of NaN itself.
_TRUE_OF_NAN = {"not_equal", "is_nan", "is_null", "is_in"}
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
        self.may_pass_nan = False
        # Unlike Arrow's own text, this leaves nothing out. It goes into states, so it never changes.
        (self.spelled,) = self._spell(iter(_TOKEN.findall(listed)))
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
        from pyarrow import acero

        table = pa.Table.from_batches([record_batch(columns, rows)])
        source = acero.Declaration("table_source", acero.TableSourceNodeOptions(table))
        tested = acero.Declaration("project", acero.ProjectNodeOptions([self.expression]), [source])
        passed = tested.to_table(use_threads=False).column(0).combine_chunks()
        if passed.type not in (pa.bool_(), pa.null()):
            raise pa.ArrowTypeError(f"it gives {passed.type}, not true or false")
        return passed.cast(pa.bool_())

    def _spell(self, tokens: Iterator[tuple[str, str]], is_joined: bool = True) -> Iterator[str]:
        """The terms up to the end of the enclosing call. ``is_joined`` says that only "and" and "or" enclose them."""
        for key, value in tokens:
            if key == "end":
                return
            if key == "call":
                # Any other function may turn a failed test into a pass, as ``(x > 3) == False`` does.
                is_turned = not is_joined and (value in _COMPARISONS or value in ("is_finite", "is_inf"))
                self.may_pass_nan |= is_turned or value in _TRUE_OF_NAN
                yield f"{value}({', '.join(self._spell(tokens, is_joined and value in _JOINS))})"
            elif key in ("literal", "options"):
                constant = self._constants[int(value)][0].as_py()
                if key == "options":
                    constant = {name: each for name, each in sorted(constant.items()) if name != "_type_name"}
                text = repr(constant)
                yield text if len(text) <= _LONGEST_SPELLED else f"#{xxh3_64_hexdigest(text.encode())}"
            else:
                path = [value] if key == "field_ref" else [next(tokens)[1] for _ in range(int(value))]
                self.fields.append(path)
                yield f"field({', '.join(map(repr, path))})"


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
