"""Output for a person at a terminal. Whatever came from a user's data passes through ``safe``."""

import json
import re
import shutil
from collections.abc import Sequence
from textwrap import TextWrapper
from typing import Any

import numpy as np
import pyarrow as pa

from streamds.arguments import describe_size
from streamds.columns.extensions import MSGPACK, NumpyType, present_type

# Control codes, line separators, marks that reorder text, and bytes of a file's name that are no characters.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LONGEST_NAME = 24  # Of the names beside wrapped values, which need the room more.


def safe(text: object) -> str:
    r"""On one line, and with nothing that a terminal would obey: an escape code is spelled ``\x1b``."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def screen_width() -> int:
    return max(shutil.get_terminal_size().columns, 40)


def paragraphs(text: str, hang: str = "", indent: str = "") -> str:
    """A message, wrapped. Long words stay whole, as they are mostly paths that someone will copy."""
    wrapper = TextWrapper(screen_width(), indent, indent + hang, break_long_words=False, break_on_hyphens=False)
    return "\n".join(wrapper.fill(safe(line)) for line in text.split("\n"))


def table(
    header: Sequence[str],
    rows: Sequence[Sequence[object]],
    numeric: Sequence[int] = (),
    indent: str = "",
    wraps: bool = False,
) -> str:
    """Columns that fit the screen. Those in ``numeric`` are set to the right, and the others are clipped or wrapped."""
    from rich import console, table, text  # Here, so that ``import streamds`` does not pay for it.

    lines = [header, *rows] if header else rows
    grid = table.Table.grid(padding=(0, 2))
    for place in range(len(lines[0]) if lines else 0):
        grid.add_column(justify="right" if place in numeric else "left", no_wrap=place in numeric)
    if wraps and grid.columns:
        grid.columns[0].max_width = _LONGEST_NAME
    for line in lines:  # A ``Text`` is never read as markup.
        cells = (text.Text(safe(cell), no_wrap=not wraps, overflow="fold" if wraps else "ellipsis") for cell in line)
        grid.add_row(*cells)
    drawn = console.Console(width=screen_width() - len(indent)).render_lines(grid, pad=False)
    return "\n".join((indent + "".join(segment.text for segment in line)).rstrip() for line in drawn)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(share: float) -> str:
    """Never 0% of something, nor 100% of less than all."""
    return "<0.1%" if 0 < share < 0.0005 else ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def type_name(kind: pa.DataType) -> str:
    kind = present_type(kind)
    if kind == MSGPACK:
        return "any"
    if isinstance(kind, NumpyType):
        return f"array<{type_name(kind.item_type)}>"
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return f"list<{type_name(kind.value_type)}>"
    if pa.types.is_struct(kind):
        return "{" + ", ".join(f"{field.name}: {type_name(field.type)}" for field in kind) + "}"
    return {"halffloat": "float16", "float": "float32", "double": "float64"}.get(str(kind), str(kind))


def spelled(value: Any, labels: Sequence[str] = ()) -> str:
    """A value of a row in words. A class number is followed by its name among ``labels``."""
    if type(value) is int and 0 <= value < len(labels):
        return f"{value} ({labels[value]})"
    if isinstance(value, str):
        return value if value.strip() else json.dumps(value)
    if isinstance(value, bytes):
        return f"<{describe_size(len(value))} of binary>"
    if isinstance(value, np.ndarray):
        return f"<{value.dtype} array of shape {value.shape}>"
    if hasattr(value, "getpixel"):
        return f"<{value.mode} image of {value.width} x {value.height}>"
    if value is None or isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=spelled, skipkeys=True)
    return str(value)
