"""The type of a CSV column: a number or a boolean only if every cell is one and would lose nothing by it."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from streamds.columns.values import encode_values

# No plus signs or leading zeros, which belong to phone numbers and postcodes.
_WHOLE = r"(0|[1-9][0-9]{0,37})"
_FLOAT = rf"-?({_WHOLE}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{{1,3}})?|-?(?i:inf|infinity|nan)"
_PATTERNS = {
    "empty": "",
    "integer": r"0|-?[1-9][0-9]{0,37}",
    "float": _FLOAT,
    "decimal comma": _FLOAT.replace(r"\.", ","),
    "boolean": "(?i:true|false)",
}
_THOUSANDS = r"^-?[1-9][0-9]{0,2}([.,][0-9]{3})?$|^0?$"
_GROUPED = re.compile(r"\s*-?[1-9]\d*([.,' \xa0\u202f]\d{3})*[.,' \xa0\u202f]\d+\s*", re.ASCII)
_LIKE_A_NUMBER = r"^\s*[-−(]?[0-9][0-9.,\x{a0}\x{202f} ]*[-)]?\s*$"


class ColumnType:
    """Sees all of a column's cells and keeps the readings that fit them, best first."""

    def __init__(self, decimal: str | None, semicolons: bool) -> None:
        # Semicolons separate cells where commas are decimal marks. There 1.234 could be a thousand, or one.
        self._decimal, self._doubtful = decimal, semicolons and decimal is None
        self._fitting = [reading for reading in _PATTERNS if reading != "decimal comma" or self._doubtful]
        self._has_digits = self.has_whole = False
        self.obstacle = ""  # Why a column that is mostly numbers stays text.

    def see(self, cells: pa.Array, line: Callable[[int], int]) -> None:
        """``line`` gives the line of the cell at an index."""
        if not self._fitting:
            return
        are_alike = not self._doubtful and _are_short_integers(cells)  # Then any one stands for all.
        distinct = cells[:1] if are_alike else pc.unique(_tidy(cells, self._decimal))
        misfits, unsure = {}, distinct
        for reading in self._fitting:
            misfits[reading] = _misfits(unsure, reading)
            if reading == "integer" and not len(
                misfits[reading]
            ):  # Short integers are floats too, so two stand for all.
                unsure = pa.concat_arrays(
                    [distinct[:2], distinct.filter(pc.greater(_lengths(distinct), pa.scalar(15)))]
                )
        self._fitting = [reading for reading in self._fitting if not len(misfits[reading])]
        if self._fitting:
            self._has_digits = self._has_digits or pc.match_substring_regex(distinct, "[0-9]").true_count > 0
            self.has_whole = self.has_whole or pc.ascii_is_decimal(pc.ascii_ltrim(distinct, "-")).true_count > 0
            self._doubtful = self._doubtful and pc.match_substring_regex(distinct, _THOUSANDS).false_count == 0
            if not self._doubtful:
                self.obstacle = ""
            elif len(marked := distinct.filter(pc.match_substring_regex(distinct, "[.,]"))):
                self.obstacle = f"{marked[0]} could be a fraction or thousands (--decimal)"
        elif self._has_digits or pc.match_substring_regex(cells, _LIKE_A_NUMBER).true_count * 2 >= len(cells):
            index = pc.index(_tidy(cells, self._decimal), min(misfits.values(), key=len)[0]).as_py()
            option = "--decimal" if _GROUPED.fullmatch(cell := cells[index].as_py()) else "--type"
            self.obstacle = f"line {line(index)} has {cell[:40]!r} ({option})"

    @property
    def readings(self) -> list[str]:
        only_words = self._fitting[:1] == ["float"] and not self._has_digits  # "Infinity" and "Nan" are also names.
        return ["text"] if only_words or self.obstacle else [*self._fitting, "text"]


def read_as(cells: pa.Array, reading: str, decimal: str | None) -> pa.Array:
    """Empty cells are null among numbers and booleans, and stay empty among text."""
    if reading in ("text", "empty"):
        return cells
    if reading == "integer":
        with suppress(pa.ArrowInvalid):  # Most need no tidying.
            return cells.cast(pa.int64())
    cells = _tidy(cells, decimal)
    cells = pc.if_else(pc.equal(_lengths(cells), pa.scalar(0)), None, cells)
    if reading == "boolean":
        return pc.ascii_lower(cells).cast(pa.bool_())
    if reading != "integer":
        return pc.replace_substring(cells, ",", ".").cast(pa.float64())
    try:
        return cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return encode_values([cell and int(cell) for cell in cells.to_pylist()])


def _tidy(cells: pa.Array, decimal: str | None) -> pa.Array:
    """Without spaces around them and, if the user named the decimal mark, with numbers written the plain way."""
    cells = pc.ascii_trim(cells, " ")
    if decimal is None:
        return cells
    separators = r"[%s'\x{a0}\x{202f} ]" % ("," if decimal == "." else ".")
    grouped = pc.match_substring_regex(cells, rf"^-?[1-9][0-9]{{0,2}}({separators}[0-9]{{3}})+(\{decimal}[0-9]*)?$")
    cells = pc.if_else(grouped, pc.replace_substring_regex(cells, separators, ""), cells)
    if decimal == ",":  # A point that is left is no decimal mark, and must not be read as one.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
    return cells


def _are_short_integers(cells: pa.Array) -> bool:
    if pc.ascii_is_decimal(cells).false_count or pc.max(lengths := _lengths(cells)).as_py() > 15:
        return False
    return not pc.and_(pc.starts_with(cells, "0"), pc.greater(lengths, pa.scalar(1, pa.int32()))).true_count


def _lengths(cells: pa.Array) -> pa.Array:
    return pc.binary_length(cells)  # type: ignore[call-overload]


def _misfits(cells: pa.Array, reading: str) -> pa.Array:
    fits = pc.match_substring_regex(cells, f"^({_PATTERNS[reading]}|)$")
    if fits.false_count or reading not in ("float", "decimal comma"):
        return cells.filter(pc.invert(fits))
    # A float holds any 15 digits, and whatever it prints as itself.
    risky = cells.filter(
        pc.or_(pc.greater(_lengths(cells), pa.scalar(15)), pc.match_substring_regex(cells, r"[eE].?\d{3}"))
    )
    pointed = pc.replace_substring(risky, ",", ".")
    risky = risky.filter(pc.not_equal(pointed.cast(pa.float64()).cast(pa.string()), pointed))
    return pa.array([cell for cell in map(str, risky) if not _float_holds(cell.replace(",", "."))], pa.string())


def _float_holds(text: str) -> bool:
    number, exact = float(text), Decimal(text)
    digits = len(exact.as_tuple().digits)
    return math.isfinite(number) and exact in (Decimal(repr(number)), Decimal(f"{number:.{digits - 1}e}"))
