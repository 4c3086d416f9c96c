"""Output for a person at a terminal. Whatever came from a user's data passes through ``safe``."""

import json
import re
import shutil
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from streamds.arguments import describe_size
from streamds.columns.extensions import MSGPACK, NumpyType, present_type
from streamds.display.thumbnails import as_image

# Control codes, line separators, marks that reorder text, and bytes of a file's name that are no characters.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_LINES = 4  # Of one value.
_MOST_CHARACTERS_A_CELL = 4  # Accents and other marks take no room of their own.


def safe(text: object) -> str:
    r"""On one line, and with nothing that a terminal would obey: an escape code is spelled ``\x1b``."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def screen_width() -> int:
    return max(shutil.get_terminal_size().columns, 40)


def width(text: str) -> int:
    """In the terminal's cells."""
    from rich.cells import cell_len

    return cell_len(text)


def clip(text: str, limit: int) -> str:
    return text if width(text) <= limit else text[: _fitting(text, limit - 3)] + "..."


def wrap(text: str, limit: int, split_words: bool = True) -> list[str]:
    lines = []
    while (end := _fitting(text, limit)) < len(text):
        space = text.rfind(" ", 1, end + 1)
        if space < 0 and not split_words and (space := text.find(" ", end)) < 0:
            break
        lines.append(text[: end if space < 0 else space])
        text = text[end if space < 0 else space + 1 :]
    return [*lines, text]


def paragraphs(text: str, hang: str = "") -> str:
    """A message, wrapped. Long words stay whole, as they are mostly paths that someone will copy."""
    limit = screen_width() - len(hang)
    return "\n".join(f"\n{hang}".join(wrap(safe(line), limit, split_words=False)) for line in text.split("\n"))


def table(
    header: Sequence[str], rows: Sequence[Sequence[object]], numeric: Sequence[int] = (), indent: str = ""
) -> str:
    """The widest columns are clipped until it fits. Those in ``numeric`` are set to the right."""
    lines = [list(header), *([safe(cell) for cell in row] for row in rows)]
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]
    while sum(widths) + 2 * (len(widths) - 1) > screen_width() - len(indent) and max(widths) > 8:
        widths[widths.index(max(widths))] -= 1
    for line in lines:
        for index, limit in enumerate(widths):
            cell = clip(line[index], limit)
            padding = " " * (limit - width(cell))
            line[index] = padding + cell if index in numeric else cell + padding
    return "\n".join(indent + "  ".join(line).rstrip() for line in lines)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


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


def spelled(value: object, labels: Sequence[str] = ()) -> str:
    """A value of a row in words. A class number is followed by its name among ``labels``."""
    if type(value) is int and 0 <= value < len(labels):
        return f"{value} ({labels[value]})"
    if isinstance(value, str):
        return value if value.strip() else json.dumps(value)
    if isinstance(value, bytes):
        return f"<{describe_size(len(value))} of binary>"
    if isinstance(value, np.ndarray):
        return f"<{value.dtype} array of shape {value.shape}>"
    if (image := as_image(value)) is not None:
        return f"<{image.mode} image of {image.width} x {image.height}>"
    if value is None or isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=spelled, skipkeys=True)
    return str(value)


def shortened(text: str, limit: int, full: bool) -> list[str]:
    """The text as lines of ``limit`` cells. Unless ``full``, only the first few, and then how long it is."""
    lines = wrap(safe(text if full else text[: _MOST_CHARACTERS_A_CELL * _MOST_LINES * limit]), limit)
    if full or len(lines) <= _MOST_LINES + 1:
        return lines
    return [*lines[:_MOST_LINES], f"... ({len(text):,} characters)"]


def _fitting(text: str, limit: int) -> int:
    """How many characters from the start fit in ``limit`` cells; at least one."""
    from rich.cells import chop_cells

    # Only the start is measured, or wrapping a long text would take quadratic time.
    lines = chop_cells(text[: _MOST_CHARACTERS_A_CELL * limit], limit)
    return len(next(filter(None, lines), text))
