"""What the top of a CSV file shows: its delimiter, where the table starts, and whether it has a header."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import count, filterfalse, islice
from statistics import median

from streamds.ingest.readers.csv_syntax import Row, Syntax

_USUAL = ("\t", ",", ";", "|||", "||", "|", "\x01")
_UNUSUAL = ("::", ":", "^", "~", " ")  # Common in prose, so taken only when they give a table with numbers in it.
NO_DELIMITER = "\x1f"  # For a file of one column: a control character that text does not hold.
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 30
_VALUE = re.compile(r"[-+]?\.?\d[\d.,:/ TZ+-]*(e[-+]?\d+)?|true|false", re.IGNORECASE)
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum", re.IGNORECASE)
_MISSING = {"", "na", "n/a", "nan", "null", "none", "-", "?"}
_NAME = re.compile(r"(?!\s)(\S+\s?){1,5}(?<![.!?。])")


def sample(head: bytes, syntax: Syntax) -> list[Row]:
    """The first rows that are not blank."""
    return list(islice(filterfalse(syntax.is_blank, islice(syntax.records(head), 20 * _SAMPLE_ROWS)), _SAMPLE_ROWS))


def usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of cells, not counting comments. Of equals, the first that is above one."""
    widths = Counter(len(row.cells) for row in rows if row.text[:1] != b"#") or Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width > 1), default=1)


def find_delimiter(head: bytes, expected: str, quoting: bool) -> str:
    """The one that gives the most rows of one width. ``expected``, from the file's name, needs the least evidence."""
    scores: dict[str, tuple[float, int, bool]] = {}
    for delimiter in (*_USUAL, *_UNUSUAL):
        if delimiter.encode() not in head or (delimiter in _UNUSUAL and scores):
            continue
        rows = sample(head, Syntax(delimiter, quoting))
        width = usual_width(rows)
        fits = [len(row.cells) == width for row in rows if row.text[:1] != b"#" or len(row.cells) == width]
        if width == 1 or (delimiter in ("|||", "||") and delimiter.encode() not in rows[0].text):
            continue
        if delimiter in _UNUSUAL:
            plausible = all(fits) and _names_over_values(rows[0], rows[1:])
        elif delimiter == expected or fits[0]:
            plausible = delimiter == expected or sum(fits) * 2 >= len(fits)
        else:
            plausible = table_start(rows, width) > 0
        if plausible:
            decimal_commas = delimiter == "," and not re.search(rb"(?<!\d),|,(?!\d)", head) and b";" in rows[0].text
            # Quotes that enclose whole cells under one delimiter stand in the middle of cells under another.
            loose = sum('"' in cell for cell in rows[0].cells)
            scores[delimiter] = (sum(fits) / len(fits), -loose, not decimal_commas)
    best = max(scores, key=scores.__getitem__, default=expected)
    rows = sample(head, Syntax(best, quoting))
    widths = {len(row.cells) for row in rows[1:]}
    # Under one name, lines that hold the delimiter now and then are prose.
    prose = rows and len(rows[0].cells) == 1 and len(widths) > 1 and (usual_width(rows) == 1 or len(widths) > 2)
    return NO_DELIMITER if prose and not table_start(rows) else best


def is_padded(rows: Sequence[Row], delimiter: str) -> bool:
    """Whether the writer put a space after every delimiter, as the first row of the table shows."""
    first = next((row for row in rows if len(row.cells) == usual_width(rows)), rows[0])
    spaced = [cell.startswith(" ") for cell in first.cells[1:] if cell]
    return delimiter in ",;|" and bool(spaced) and all(spaced)


def table_start(rows: Sequence[Row], width: int | None = None) -> int:
    """The index of the table's first row: 0 unless the rows above another are clearly titles or comments."""
    width = width or usual_width(rows)
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        above = rows[:index]
        if len(row.cells) != width or not above:
            continue
        if width == 1:  # With one column, only a phrase set apart from a single word is clearly a title.
            marked = row.line > above[-1].end or not above[-1].filled or all(r.text[:1] == b"#" for r in above)
            if marked and row.cells[0].isidentifier() and all(" " in r.cells[0].strip() or not r.filled for r in above):
                return index if index < 4 else 0
            continue
        comments = row.filled > 1 and all(title.text[:1] == b"#" and title.filled < width for title in above)
        if comments and (len(rows[0].cells) != width or _names_over_values(row, rows[index + 1 :])):
            return index
        if row.filled <= max(title.filled for title in above):
            continue
        full_width = [title for title in above if len(title.cells) == width]
        has_value = any(_VALUE.fullmatch(cell.strip()) for each in full_width if each.filled > 2 for cell in each.cells)
        if _names_over_values(row, rows[index + 1 :]) and not has_value:
            return index
        set_apart = row.line > above[-1].end or not full_width
        like_names = all(map(_NAME.fullmatch, row.cells)) and b", " not in row.text
        if set_apart and like_names and all(title.filled == 1 for title in above):
            return index
    return 0


def _over_values(first: Row, body: Sequence[Row]) -> list[str]:
    """The cells of ``first`` that stand above columns of numbers, dates or booleans."""
    found = []
    for index, cell in enumerate(first.cells[:1000]):
        below = [row.cells[index].strip() for row in body if len(row.cells) > index]
        below = [other for other in below if other.lower() not in _MISSING]
        values = sum(bool(_VALUE.fullmatch(other)) for other in below)
        if cell.strip().lower() not in _MISSING and values * 2 > len(below):
            found.append(cell.strip())
    return found


def _names_over_values(first: Row, body: Sequence[Row]) -> bool:
    cells = _over_values(first, body)
    return bool(cells) and not any(map(_VALUE.fullmatch, cells))


def has_header(first: Row, body: Sequence[Row]) -> bool | None:
    """None if the first row has a sentence, and so could be either."""
    cells = [cell.strip() for cell in first.cells]
    body = [row for row in body if row.cells != first.cells]
    over = _over_values(first, body)
    values = [cell for cell in over if _VALUE.fullmatch(cell)]
    if len(values) < len(over):
        return True
    years = len(values) > 1 and values[0].isdigit() and 1900 < int(values[0][:9]) < 2100
    if years and values == [str(int(values[0]) + step) for step in range(len(values))]:
        return True
    numbered = [cell for cell in cells if cell] == list(map(str, range(first.filled)))  # As pandas names columns.
    if numbered and len(cells) > 1 and not all(cells[0] and "".join(row.cells).isdigit() for row in body):
        return True
    if values or (not body and any(map(_VALUE.fullmatch, cells))):
        return False
    if any(cell and [cell] == row.cells[index : index + 1] for index, cell in enumerate(cells[:1000]) for row in body):
        return False  # A class, such as "spam", comes again in its column.
    ended = [cell.endswith((".", "!", "?", "。")) for cell in cells]
    if all(ended):
        return False
    if any(len(cell) > 100 or (end and cell.count(" ") > 1) for cell, end in zip(cells, ended, strict=True)):
        return None
    return True


def could_be_data(first: Row, body: Sequence[Row]) -> bool:
    """Whether nothing but habit speaks for a header: no numbers are below it, and it is about as long as the rows."""
    for index, cell in enumerate(first.cells[:1000]):
        below = [len(row.cells[index].split()) for row in body if len(row.cells) > index]
        if not below or not median(below) / 2 < len(cell.split()) < median(below) * 2:
            return False
    return not _over_values(first, body)


def starts_with_units(body: Sequence[Row]) -> bool:
    """Whether the row below the header has nothing but words, each above a column of numbers, as in ",kg,$"."""
    if len(body) < 3 or len(body[0].cells) < 2:
        return False
    row = body[0]._replace(cells=["(none)" if cell == "-" else cell for cell in body[0].cells])  # A dash is a unit too.
    words = [cell for cell in _over_values(row, body[1:]) if not _VALUE.search(cell)]
    return 0 < len(words) == body[0].filled


def is_totals(above: Sequence[str], last: Sequence[str]) -> bool:
    """Whether a row is "Total" and numbers, and unlike the one above. In a list of words, "total,12" is data."""
    label, *others = [cell for cell in last if cell] or [""]
    if not (others and _TOTAL.fullmatch(label) and all(map(_VALUE.search, others))):
        return False
    return last.count("") > above.count("") or bool(_VALUE.fullmatch(above[last.index(label)]))


def column_names(cells: Sequence[str]) -> list[str]:
    """A blank name becomes "column_3", and the second "text" becomes "text_2"."""
    given = [cell.replace("\0", "").strip() for cell in cells]
    reserved, names = set(given), {}
    for number, name in enumerate(given, 1):
        if not name or name in names:
            choices = (f"{name or 'column'}_{suffix}" for suffix in count(2 if name else number))
            name = next(choice for choice in choices if choice not in reserved and choice not in names)
        names[name] = number
    return list(names)
